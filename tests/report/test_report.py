"""`zsvqa report`: its tables, the terminal summary, and input validation."""

import json
import re
import shutil
from statistics import mean, stdev

import pyarrow.parquet as pq
import pytest

import zsvqa_hf
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.metrics import LABELS
from zsvqa_hf.report import summary_text, write_report
from zsvqa_hf.report.loading import load_results
from zsvqa_hf.scoring import Sample
from zsvqa_hf.scoring.predictions import write_predictions
from zsvqa_hf.training.train import train


def make_predictor(*types):
    return lambda row: row["answer"] if row["question_type"] in types else "wrong"


def copy_with_source_fields(prepared, directory, **source):
    shutil.copytree(prepared, directory)
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["source"] |= source
    (directory / "manifest.json").write_text(json.dumps(manifest))
    return directory


@pytest.mark.slow
def test_tables_match_each_runs_metrics(run_report, read_table, bow_runs, tmp_path):
    assert run_report(*bow_runs.values()).code == 0
    metrics = {config: json.loads((run / "metrics.json").read_text()) for config, run in bow_runs.items()}
    for config, column in (("standard", "standard validation bow"), ("zero_shot", "zero_shot test bow")):
        for key, label in LABELS.items():
            actual = [float(read_table("table4")[label][column + end]) for end in ("", " low", " high")]
            assert actual == pytest.approx([metrics[config][key], *metrics[config]["intervals"][key]], abs=1e-3)
    color = {config: values["per_type"]["color"]["accuracy"] for config, values in metrics.items()}
    assert float(read_table("gap")["color"]["zero_shot test bow"]) == pytest.approx(
        color["zero_shot"] - color["standard"]
    )

    page = (tmp_path / "page.html").read_text("utf-8")
    for part in ("Table 2", "Table 3", "Table 4", "Figure 4", "Figure 7", "Figure 8", "Figure 9"):
        assert re.search(f"<figcaption>[A-Z][^<]+ <span[^>]*>the paper’s {part}</span>", page)
    assert "Comparison with the paper" not in page
    assert str(tmp_path.parent) not in page
    for name in ("cost", "gap", "settings", "table2", "table3", "table4"):
        assert all((tmp_path / "tables" / f"{name}.{suffix}").is_file() for suffix in ("csv", "md", "tex"))
    for path in (tmp_path / "page.html", *(tmp_path / "tables").glob("[a-z]*")):
        assert path.suffix == ".pdf" or "synthetic" in path.read_text("utf-8"), path


def remove_training_row(data):
    path = data.get_split_path("zero_shot", "train")
    pq.write_table(pq.read_table(path)[1:], path)


def hold_out_frequent_word(data):
    manifest = json.loads((data.root / "manifest.json").read_text())
    manifest["configs"]["zero_shot"]["types"]["color"]["test"].append("what")
    (data.root / "manifest.json").write_text(json.dumps(manifest))


def copy_test_image_into_training(data):
    ids = (data.read("zero_shot", split)["image_id"][0].as_py() for split in ("test", "train"))
    shutil.copyfile(*map(data.image_paths().get, ids))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tamper", "statement"),
    [
        (remove_training_row, "The rows match the manifest"),
        (hold_out_frequent_word, "No held-out word is above its threshold"),
        (copy_test_image_into_training, "No image has a copy"),
    ],
)
def test_report_warns_about_dataset_changed_after_prepare(
    demo_source, write_predictions_file, tmp_path, tamper, statement
):
    data = Prepared.open(zsvqa_hf.prepare(shutil.copytree(demo_source, tmp_path / "source"), tmp_path / "data"))
    predictions = write_predictions_file("model_standard.json", data, "standard", make_predictor("color"))
    tamper(data)
    write_report(data.root, [predictions], tmp_path / "page.html")
    assert f"zero_shot violate an invariant: “{statement}" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.slow
def test_full_summary_groups_configs_by_model_in_80_columns(prepared, bow_runs, write_predictions_file):
    files = [
        write_predictions_file(
            f"model{index}_{config}.json", prepared, config, make_predictor("color") if index else make_predictor()
        )
        for index in range(4)
        for config in bow_runs
    ]
    lines = summary_text(Prepared.open(prepared), [*bow_runs.values(), *files]).splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[0] == "The cost of an unseen word"
    assert ["standard", "zero-shot", "strict"] in [line.split()[:3] for line in lines]
    color = [value for line in lines if line.startswith("color") for value in line.split()[1:]]
    assert color[3:] == ["0.0"] * 3 + ["100.0"] * 9
    assert any("synthetic" in line for line in lines)


@pytest.mark.slow
def test_compact_summary_is_one_table_with_a_row_per_model(prepared, write_predictions_file, tmp_path):
    labels = ["first", "second", "a_model_with_a_name_that_overflows_its_column"]
    files = [
        write_predictions_file(f"{label}_{config}.json", prepared, config, lambda row: row["answer"])
        for label in labels
        for config in ("standard", "zero_shot", "paired_seen", "paired_unseen")
    ]
    summary = write_report(prepared, files, tmp_path / "page.html")
    lines = summary.splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) <= 18
    assert lines[1].split() == ["model", "standard", "zero-shot", *["seen", "unseen", "cost"] * 2]
    assert lines[3].split() == ["first", "100.0", "100.0", *["100.0", "100.0", "0.0"] * 2]
    assert [summary.count(text) for text in ("first", "synthetic", "A-MPT:", "Cost:")] == [1, 1, 1, 1]


@pytest.mark.slow
def test_gap_uses_only_shared_types(run_report, read_table, demo_source, write_predictions_file, tmp_path):
    source = shutil.copytree(demo_source, tmp_path / "source", ignore=shutil.ignore_patterns("Images"))
    path = source / "Annotations/mscoco_val2014_annotations.json"
    document = json.loads(path.read_text())
    for record in document["annotations"]:
        record["question_type"] = record["question_type"].replace("counting", "color")
    path.write_text(json.dumps(document))
    data = zsvqa_hf.prepare(source, tmp_path / "data")
    files = [
        write_predictions_file(f"m_{c}.json", data, c, make_predictor("counting")) for c in ("standard", "zero_shot")
    ]
    result = run_report(*files, data=data)
    assert float(read_table("table4")["Arithmetic MPT"]["zero_shot test m"]) > 5
    assert read_table("table4")["counting"]["standard validation m"] == ""
    assert float(read_table("gap")["Arithmetic MPT"]["zero_shot test m"]) == 0
    assert ["m", "0.0", "0.0"] in [line.split() for line in result.out.splitlines()]
    assert "averaged over 11 shared types" in result.out
    full_lines = summary_text(data, files).splitlines()
    assert next(line for line in full_lines if "shared types" in line).split()[-2:] == ["0.0", "0.0"]
    # The mean over the shared types has a name of its own.
    assert float(read_table("accuracy")["m"]["zero-shot"]) == 0
    assert "MPT of 11 shared types on each split" in (tmp_path / "tables/accuracy.md").read_text("utf-8")


@pytest.mark.slow
def test_published_results_appear_only_for_full_tdiuc(run_report, read_table, zsvqa, prepared, bow_runs, tmp_path):
    data = copy_with_source_fields(prepared, tmp_path / "data", full_tdiuc=True)
    assert run_report(*bow_runs.values(), data=data).code == 0
    pooled = zsvqa("score", "--data", data, "--pred_ann", bow_runs["zero_shot"], "--split", "validation+test", "--json")
    row = read_table("table4_paper_zero_shot")["Simple accuracy"]
    assert (float(row["bow ours"]), row["bow paper"]) == (pytest.approx(json.loads(pooled.out)["accuracy"]), "63.67")
    assert json.loads(pooled.out)["count"] == sum(
        map(Prepared.open(data).get_config("zero_shot").rows.get, ["validation", "test"])
    )
    assert read_table("table4_paper_standard")["color"]["bow paper"] == "40.91"
    assert read_table("table2_paper")["color"]["threshold paper"] == "65"
    assert read_table("table3_paper")["questions"]["zero_shot test paper"] == "92898"
    assert "63.67" in summary_text(data, list(bow_runs.values()))
    assert "<h2>Comparison with the paper" in (tmp_path / "page.html").read_text("utf-8")

    (tmp_path / "tables/cost_of_mine.tex").write_text("mine")
    assert "compared with the paper" not in summary_text(prepared, bow_runs["standard"])
    assert run_report(bow_runs["standard"]).code == 0
    remaining = {path.stem for path in (tmp_path / "tables").glob("[a-z]*.tex")}
    assert remaining == {"accuracy", "settings", "table2", "table3", "table4", "variants", "cost_of_mine"}


@pytest.mark.slow
def test_runs_are_grouped_by_model_fingerprint(run_report, read_table, prepared, bow_runs, tmp_path):
    seeds = [bow_runs["standard"], train(prepared, "standard", "bow", tmp_path / "1", epochs=3, seed=1).root]
    accuracies = [json.loads((run / "metrics.json").read_text())["accuracy"] for run in seeds]
    result = run_report(*seeds, seeds[1], bow_runs["zero_shot"])
    row = read_table("table4")["Simple accuracy"]
    actual = [float(row[f"standard validation bow{end}"]) for end in ("", " std")]
    assert actual == pytest.approx([mean(accuracies), stdev(accuracies)]) and actual[1] > 0
    assert "{:.1f} ± {:.1f}".format(*actual) in summary_text(prepared, [*seeds, bow_runs["zero_shot"]])
    assert "Means over 1 to 2 seeds" in " ".join(result.out.split())
    assert "1 model, 2 seeds" in (tmp_path / "page.html").read_text("utf-8")

    shorter = train(prepared, "standard", "bow", tmp_path / "2", epochs=1, seed=2).root
    assert list(load_results(Prepared.open(prepared), [*seeds, shorter]).labels) == ["bow, epochs 3", "bow, epochs 1"]
    copy = shutil.copytree(seeds[0], tmp_path / "copy")  # a duplicate seed must not count as a second sample
    assert [len(entry.seeds) for entry in load_results(Prepared.open(prepared), [seeds[0], copy]).entries] == [1, 1]


@pytest.mark.parametrize(
    ("names", "models"),
    [
        (["a/m.json", "b/m.json"], {"m, a/m.json": 1, "m, b/m.json": 1}),
        (["m_seed0_standard.json", "m-standard-seed1.json", "n.json"], {"m": 2, "n": 1}),
        (["m/seed=0/predictions.json", "m/seed=1/predictions.json"], {"m": 2}),
        (["a/m_seed0.json", "a/m_seed1.json", "b/m_seed0.json"], {"m, a/m.json": 2, "m, b/m.json": 1}),
        (["llava_7.json", "llava_13.json"], {"llava_7": 1, "llava_13": 1}),
    ],
)
def test_files_are_grouped_as_seeds_by_path(prepared, write_predictions_file, names, models):
    files = [write_predictions_file(name, prepared, "standard", make_predictor()) for name in names]
    entries = load_results(Prepared.open(prepared), files).entries
    assert {entry.label: len(entry.seeds) for entry in entries} == models


@pytest.mark.slow
def test_page_states_sample_and_matching_mode(prepared, bow_runs, tmp_path):
    data, sample = Prepared.open(prepared), Sample(2)
    rows = data.read("zero_shot", "test")
    rows = rows.take(sample.rows(rows["question_id"], rows["question_type"]))
    completions = [f"It is {answer}." for answer in rows["answer"].to_pylist()]
    record = {"config": "zero_shot", "split": "test", "model": "vlm", "sample": sample, "matching": "lenient"}
    write_predictions(tmp_path / "p.json", rows["question_id"], completions, prepared=data, **record)
    write_report(data, [bow_runs["zero_shot"], *tmp_path.glob("*.json")], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    for words in ("vlm (sample)", "vlm on zero_shot: Scored on a sample", "matching:lenient"):
        assert words in page
    assert page.count('<dt>vlm</dt><dd class="correct">') == page.count("<article") == len(rows)


@pytest.mark.slow
def test_missing_predictions_require_missing_as_wrong(run_report, prepared, write_predictions_file):
    path = write_predictions_file("m.json", prepared, "zero_shot", make_predictor())
    path.write_text(json.dumps(json.loads(path.read_text())[3:]))
    assert "3 missing question ids" in run_report(path).err
    assert "have no prediction" in " ".join(run_report(path, "--missing-as-wrong").out.split())


@pytest.mark.slow
def test_report_rejects_invalid_runs_and_foreign_outputs(run_report, bow_runs, tmp_path):
    assert "is not a run" in run_report(tmp_path).err
    assert "nowhere.json: No such file" in run_report(tmp_path / "nowhere.json").err

    other = shutil.copytree(bow_runs["zero_shot"], tmp_path / "other")
    record = json.loads((other / "run.json").read_text())
    record["data"]["fingerprint"] = "0"
    (other / "run.json").write_text(json.dumps(record))
    assert "was made on another zero_shot split" in run_report(other).err

    for user_file in (tmp_path / "tables" / "table4.md", tmp_path / "page.html"):
        user_file.parent.mkdir(exist_ok=True)
        user_file.write_text("mine")
        assert "already exists" in run_report(bow_runs["standard"]).err
        assert user_file.read_text() == "mine"


@pytest.mark.slow
def test_report_supports_untyped_data_with_shared_test_rows(run_report, read_table, write_predictions_file, tmp_path):
    rows = [
        f"{index},{index},Is the thing{index if index % 6 == 0 else ''} red?,{'yes' if index % 2 else 'no'}"
        for index in range(120)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["question_id,image_id,question,answer", *rows]))
    data = zsvqa_hf.prepare(tmp_path / "rows.csv", tmp_path / "data")
    assert (
        "fits both" in run_report(write_predictions_file("m.json", data, "zero_shot", make_predictor()), data=data).err
    )
    files = [
        write_predictions_file(f"m_{c}.json", data, c, lambda row: row["answer"]) for c in Prepared.open(data).configs
    ]
    assert run_report(*files, data=data).code == 0
    for location in ("standard validation", "zero_shot test", "zero_shot_strict test"):
        assert float(read_table("table4")["Simple accuracy"][f"{location} m"]) == 100
    assert "Figure 9" in (tmp_path / "page.html").read_text("utf-8")
