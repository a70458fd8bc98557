import json
import shutil
from collections import Counter

import pytest
from support import ROOT
from support.launching import start_process, wait_for_process

import zsvqa_hf
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.generation import Generation
from zsvqa_hf.inference.journal import open_journal
from zsvqa_hf.inference.predict import predict
from zsvqa_hf.scoring import Sample
from zsvqa_hf.scoring.predictions import read_metadata
from zsvqa_hf.text.matching import ABSURD_ANSWER, normalize_lenient
from zsvqa_hf.vlm.model import Vlm
from zsvqa_hf.vlm.prompting import DEFAULT_PROMPT

JOB = {"config": "zero_shot", "sample": Sample(2), "generation": Generation(max_new_tokens=3), "batch_size": 5}
FLAGS = ["--config", "zero_shot", "--per-type", 2, "--max-new-tokens", 3, "--batch-size", 5]


@pytest.fixture(scope="module")
def uninterrupted_output(chat_model, data, tmp_path_factory):
    return predict(chat_model, data, tmp_path_factory.mktemp("uninterrupted") / "llava.json", **JOB)


class BatchSizes(list):
    interrupt_index = None


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that a VLM generates. The batch at `interrupt_index` raises KeyboardInterrupt."""
    sizes, generate = BatchSizes(), Vlm.generate

    def record_batch(model, questions, paths):
        if len(sizes) == sizes.interrupt_index:
            sizes.interrupt_index = None
            raise KeyboardInterrupt
        sizes.append(len(questions))
        return generate(model, questions, paths)

    monkeypatch.setattr(Vlm, "generate", record_batch)
    return sizes


@pytest.mark.parametrize("model", ["bow", "open_vocab"])
@pytest.mark.slow
def test_run_reproduces_recorded_predictions_and_score(zsvqa, runs, data, model, tmp_path):
    run, output = runs[model], tmp_path / "answers.json"
    assert zsvqa("predict", run.root, "--data", data.root, "--output", output).code == 0
    assert json.loads(output.read_text()) == json.loads(run.get_predictions_path().read_text())
    scored = json.loads(zsvqa("score", "--data", data.root, "--pred_ann", output, "--json").out)
    assert scored["per_type"] == run.metrics()["per_type"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["answers.json", "answers.json.about.json"]


@pytest.mark.slow
def test_predict_rejects_rows_from_training_split(zsvqa, runs, data, tmp_path):
    command = "predict", runs["bow"].root, "--data", data.root, "--output", tmp_path / "answers.json"
    assert "was trained on zero_shot, whose train split contains" in zsvqa(*command, "--config", "standard").err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_score_and_report_accept_sampled_predictions(zsvqa, uninterrupted_output, data, tmp_path):
    sizes = Counter(data.read("zero_shot", "test")["question_type"].to_pylist())
    scored = json.loads(zsvqa("score", "--data", data.root, "--pred_ann", uninterrupted_output, "--json").out)
    assert {name: row["count"] for name, row in scored["per_type"].items()} == {t: min(n, 2) for t, n in sizes.items()}
    assert "lenient" in scored["signature"]
    assert zsvqa("report", data.root, uninterrupted_output, "--output", tmp_path / "report.html").code == 0
    assert "llava" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_sample_depends_on_seed(runs, data, tmp_path):
    files = [predict(runs["bow"].root, data, tmp_path / f"{seed}.json", sample=Sample(2, seed)) for seed in (0, 1)]
    first, second = ({row["question_id"] for row in json.loads(file.read_text())} for file in files)
    assert len(first) == len(second)
    assert first != second


@pytest.mark.slow
def test_interrupted_job_resumes_and_finished_job_is_skipped(chat_model, data, uninterrupted_output, batches, tmp_path):
    output, batches.interrupt_index = tmp_path / "llava.json", 2
    with pytest.raises(KeyboardInterrupt):
        predict(chat_model, data, output, **JOB)
    assert not output.exists()
    other_job = JOB | {"generation": Generation(prompt="{question}")}
    with pytest.raises(ZsvqaError, match="contains unfinished predictions"):
        predict(chat_model, data, output, **other_job)
    for _ in range(2):
        predict(chat_model, data, output, **JOB)
    with pytest.raises(ZsvqaError, match="differ in prompt"):
        predict(chat_model, data, output, **other_job)
    assert output.read_bytes() == uninterrupted_output.read_bytes()
    assert sum(batches) == len(json.loads(output.read_text()))


@pytest.mark.slow
def test_two_processes_resume_single_process_job(chat_model, data, uninterrupted_output, batches, tmp_path):
    output, batches.interrupt_index = tmp_path / "llava.json", 2
    with pytest.raises(KeyboardInterrupt):
        predict(chat_model, data, output, **JOB)
    assert (len(json.loads(uninterrupted_output.read_text())) - 10) % 10, "the last round must be uneven"
    command = ["-m", "zsvqa_hf", "predict", chat_model, "--data", data.root, "--output", output, *FLAGS]
    printed = wait_for_process(start_process(tmp_path, *command, processes=2))
    assert printed.count("Resuming after 10 of") == printed.count("The predictions are in") == 1
    assert output.read_bytes() == uninterrupted_output.read_bytes()


@pytest.mark.slow
def test_predict_resumes_format_1_journal(chat_model, data, uninterrupted_output, tmp_path):
    header = json.dumps({"zsvqa_journal": 1, "job": read_metadata(uninterrupted_output).details}, separators=(",", ":"))
    (tmp_path / "llava.json.progress").write_text(f'{header}\n["a","b"]\n["c"]\n["cut sh')
    rows = json.loads(predict(chat_model, data, tmp_path / "llava.json", **JOB).read_text())
    assert [row["answer"] for row in rows[:3]] == ["a", "b", "c"]
    assert len(rows) == len(json.loads(uninterrupted_output.read_text()))


def test_default_prompt_requests_tdiuc_absurd_answer():
    assert normalize_lenient(DEFAULT_PROMPT.split('"')[1]) == ABSURD_ANSWER
    assert DEFAULT_PROMPT in (ROOT / "docs/how-to/vlm.md").read_text()


@pytest.mark.slow
def test_metadata_records_unknown_training_data_and_truncation_count(uninterrupted_output):
    metadata = read_metadata(uninterrupted_output)
    assert "trained on is unknown" in metadata.notes[0]
    assert metadata.trained_on is None
    assert 0 < metadata.cut_off <= len(json.loads(uninterrupted_output.read_text()))


@pytest.mark.parametrize("config", ["paired_seen", "paired_unseen"])
@pytest.mark.slow
def test_paired_run_defaults_to_its_training_config(data, config, tmp_path):
    run = zsvqa_hf.train(data, config, "bow", tmp_path / "run", epochs=1)
    output = predict(run.root, data, tmp_path / "answers.json")
    assert json.loads(output.read_text()) == json.loads(run.get_predictions_path().read_text())
    assert (read_metadata(output).trained_on, read_metadata(output).notes) == (config, [])


@pytest.mark.slow
def test_predict_rejects_locked_output(chat_model, data, tmp_path):
    with open_journal(tmp_path / "out.json", {}), pytest.raises(ZsvqaError, match="Another process is writing"):
        predict(chat_model, data, tmp_path / "out.json", **JOB)


@pytest.mark.slow
def test_unusable_images_are_reported_before_generation(chat_model, data, batches, tmp_path, monkeypatch):
    first, second = data.read("zero_shot", "test")["image_id"].unique().to_pylist()[-2:]
    paths = data.image_paths() | {first: str(tmp_path / "missing.jpg"), second: __file__}
    monkeypatch.setattr(type(data), "image_paths", lambda _: paths)
    with pytest.raises(ZsvqaError, match=r"damaged: 1 .*\n  missing: 1 "):
        predict(chat_model, data, tmp_path / "out.json", config="zero_shot")
    assert not batches


@pytest.mark.slow
def test_invalid_input_is_reported_and_preserves_existing_files(zsvqa, runs, chat_model, data, tmp_path):
    foreign_file, output = tmp_path / "foreign.json", tmp_path / "out.json"
    foreign_file.write_text("[]")
    text_only = shutil.copytree(runs["open_vocab"].root / "text_encoder", tmp_path / "bert")
    for arguments, message in [
        ((chat_model, *FLAGS, "--output", foreign_file), "zsvqa did not write it"),
        ((chat_model, *FLAGS, "--prompt", "Answer."), "has no {question}"),
        ((chat_model, *FLAGS, "--processor-option", "tiles"), "needs a name and an equals sign"),
        ((chat_model, *FLAGS, "--processor-option", "tiles=4"), "has no option tiles"),
        ((chat_model, *FLAGS, "--split", "dev"), "has no split 'dev'"),
        ((chat_model, *FLAGS, "--batch-size", 0), "--batch-size is 0"),
        ((chat_model,), "Say which --config"),
        ((text_only, *FLAGS), "image-text-to-text"),
        ((tmp_path / "no/such/run", *FLAGS), "is not a directory"),
        ((data.root, *FLAGS), "is not a run"),
        ((runs["bow"].root, "--prompt", "{question}"), "takes no prompt"),
        ((runs["bow"].root, "--no-images"), "applies only to a vision-language model"),
        ((chat_model, *FLAGS, "--timeout", 5), "--timeout applies only to a served model"),
    ]:
        outcome = zsvqa("predict", "--data", data.root, "--output", output, *arguments)
        assert outcome.code == 1
        assert message in outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bert", "foreign.json"]
    assert foreign_file.read_text() == "[]"
