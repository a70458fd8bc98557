import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import ROOT, run_cli_process
from support.corpora import make_rows, write_csv, write_image
from support.reference_models import save_random_encoder

import zsvqa_hf
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.encoders import image_features
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import lock_output_directory
from zsvqa_hf.models import MODELS
from zsvqa_hf.models.trained import TrainedModel
from zsvqa_hf.runs import Run
from zsvqa_hf.training.data import read_training_splits
from zsvqa_hf.training.train import train

pytestmark = pytest.mark.slow

GPU = torch.cuda.is_available()


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def get_losses(run):
    return [epoch.loss for epoch in run.record.curve]


@pytest.fixture(scope="module")
def run(data, tiny_encoder, tmp_path_factory):
    """Tests must not change it."""
    return train(data, "zero_shot", "bow_resnet", tmp_path_factory.mktemp("run"), epochs=6, image_encoder=tiny_encoder)


@pytest.fixture
def retrain(run, data, tiny_encoder, tmp_path):
    """Repeat `run`'s command, with changes, in a copy of its directory."""
    shutil.copytree(run.root, tmp_path / "run")
    same = {"data": data, "config": "zero_shot", "model": "bow_resnet", "epochs": 6, "image_encoder": tiny_encoder}
    return lambda **changes: train(**(same | {"output": tmp_path / "run"} | changes))


def test_image_features_improve_accuracy(data, tiny_encoder, tmp_path):
    accuracy = {
        model: train(data, "standard", model, tmp_path / model, image_encoder=tiny_encoder).metrics()["accuracy"]
        for model in ("bow_resnet", "bow", "img")
    }
    assert accuracy["bow_resnet"] > accuracy["bow"] + 5 > accuracy["img"] + 20


def test_metrics_equal_score_of_predictions(run, data, zsvqa):
    arguments = "--data", data.root, "--config", "zero_shot", "--split", "test"
    scored = zsvqa("score", *arguments, "--pred_ann", run.root / "predictions.json", "--json")
    assert run.metrics() == json.loads(scored.out)
    assert run.metrics()["notes"][0] == data.notes("zero_shot")[0]


def test_best_epoch_maximizes_validation_mpt(data, tiny_encoder, tmp_path):
    run = train(data, "zero_shot", "bow_resnet", tmp_path, epochs=12, learning_rate=0.5, image_encoder=tiny_encoder)
    curve = [epoch.arithmetic_mpt for epoch in run.record.curve]
    assert run.record.best_epoch == 1 + np.argmax(curve)
    assert curve[-1] < max(curve), "the last epoch must not be the best"
    rows, predictions = data.read("zero_shot", "validation"), run.read_predictions("validation")
    assert [prediction.question_id for prediction in predictions] == rows["question_id"].to_pylist()
    answers = [prediction.answer for prediction in predictions]
    assert zsvqa_hf.score(answers, rows["answer"], rows["question_type"])["arithmetic_mpt"] == max(curve)


def test_standard_dev_set_is_disjoint_from_training_images(data):
    rows = read_training_splits(data, "standard")
    trained, dev = (set(part["image_id"].to_pylist()) for part in (rows.train, rows.dev))
    assert trained.isdisjoint(dev)
    assert len(dev) == round(0.05 * len(trained | dev))
    assert len(rows.train) + len(rows.dev) == data.get_config("standard").rows["train"]


def test_vocabularies_come_from_the_training_rows_alone(run, data):
    rows = data.read("zero_shot", "train").to_pylist()
    assert set(run.read_vocabulary().words) == {word for row in rows for word in row["question_words"]}
    assert set(run.read_vocabulary().candidates) == {row["answer"] for row in rows}


@pytest.mark.parametrize("model", ["lstm_vgg", "bow_resnet", "bow", "img"])
def test_moved_run_directory_reproduces_predictions(data, tiny_encoder, tmp_path, model, monkeypatch):
    encoder = shutil.copytree(tiny_encoder, tmp_path / "encoder")
    train(data, "zero_shot", model, tmp_path / "run", epochs=1, image_encoder=str(encoder))
    shutil.rmtree(encoder)
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "another-machine"))
    trained = TrainedModel.load((tmp_path / "run").rename(tmp_path / "moved"))
    assert {Path(name).suffix for name in read_files(trained.run.root)} == {"", ".json", ".safetensors"}

    rows, expected = (
        data.read("zero_shot", "test"),
        [prediction.answer for prediction in trained.run.read_predictions()],
    )
    answers = json.loads(zsvqa_hf.predict(trained.run.root, data, tmp_path / "answers.json").read_text())
    assert [row["answer"] for row in answers] == expected
    row = rows.to_pylist()[0]
    image = data.image_paths()[row["image_id"]]
    probabilities = trained.compute_probabilities(image, row["question"], row["question_words"])
    assert trained.recipe.vocabulary.candidates[probabilities.argmax()] == expected[0]
    assert trained.compute_probabilities(image, "?", []).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, r"`seed=0` \(now 1\)"),
        ({"epochs": 5}, r"`epochs=6` \(now 5\)"),
        ({"epochs": 7, "learning_rate": 0.5}, r"with `learning_rate=\S+` \(now 0.5\)\. "),
        ({"model": "bow"}, r"with `model=bow_resnet` \(now bow\)\. "),
        ({"config": "standard"}, r"with `config=zero_shot` \(now standard\)\. "),
        ({"image_encoder": "ResNet-18"}, r"now timm/resnet18"),
    ],
)
def test_changed_settings_are_rejected_without_modifying_run(run, retrain, tmp_path, changes, message):
    with pytest.raises(ZsvqaError, match=message):
        retrain(**changes)
    assert read_files(tmp_path / "run") == read_files(run.root)


def test_changed_rows_or_images_are_rejected(run, retrain, demo_source, tmp_path):
    source = shutil.copytree(demo_source, tmp_path / "source")
    zsvqa_hf.prepare(source, tmp_path / "reseeded", seed=1)
    with pytest.raises(ZsvqaError, match="other data"):
        retrain(data=tmp_path / "reseeded")
    zsvqa_hf.prepare(source, tmp_path / "same")
    assert retrain(data=tmp_path / "same").record == run.record
    same = Prepared.open(tmp_path / "same")
    Image.new("RGB", (50, 50)).save(same.image_paths()[same.read("zero_shot", "train")["image_id"][0].as_py()])
    with pytest.raises(ZsvqaError, match="other images"):
        retrain(data=same)
    assert read_files(tmp_path / "run") == read_files(run.root)


def test_changed_encoder_weights_are_rejected(retrain, tmp_path):
    arguments = {"output": tmp_path / "own", "image_encoder": str(tmp_path / "encoder")}
    save_random_encoder(tmp_path / "encoder", "test_resnet", size=64, seed=1)
    retrain(epochs=1, **arguments)
    save_random_encoder(tmp_path / "encoder", "test_resnet", size=64, seed=2)
    for epochs in 1, 2:
        with pytest.raises(ZsvqaError, match="other weights"):
            retrain(epochs=epochs, **arguments)
    shutil.rmtree(tmp_path / "own/image_encoder")
    with pytest.raises(ZsvqaError, match="image_encoder is missing"):
        TrainedModel.load(tmp_path / "own")
    shutil.copytree(tmp_path / "encoder", tmp_path / "own/image_encoder")
    with pytest.raises(ZsvqaError, match="not the image encoder"):
        TrainedModel.load(tmp_path / "own")


def test_additional_epochs_match_uninterrupted_run(retrain, tmp_path):
    assert read_files(retrain(epochs=8).root) == read_files(retrain(epochs=8, output=tmp_path / "unbroken").root)


def test_damaged_checkpoint_is_rejected_and_results_are_preserved(run, retrain, tmp_path):
    (tmp_path / "run/checkpoint.safetensors").write_bytes(b"not tensors")
    with pytest.raises(ZsvqaError, match=r"checkpoint.safetensors is damaged"):
        retrain(epochs=8)
    assert Run.open(tmp_path / "run").metrics() == run.metrics()


def test_newer_run_format_is_rejected(retrain, tmp_path):
    (tmp_path / "run/run.json").write_text('{"format_version": 3}')
    with pytest.raises(ZsvqaError, match="Upgrade"):
        retrain()


def test_foreign_or_locked_directory_is_rejected(retrain, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/metrics.json").write_text("mine")
    with pytest.raises(ZsvqaError, match="not a zsvqa run directory"):
        retrain(output=tmp_path / "notes")
    assert read_files(tmp_path / "notes") == {"metrics.json": b"mine"}
    with lock_output_directory(tmp_path / "run", "run"), pytest.raises(ZsvqaError, match="Another process"):
        retrain(epochs=8)


def test_streamed_features_match_resident_features(run, retrain, tmp_path, monkeypatch):
    monkeypatch.setattr(image_features, "get_feature_capacity", lambda device: 0)
    assert read_files(retrain(output=tmp_path / "streamed").root) == read_files(run.root)


def test_default_precision_matches_fp32_losses(run, retrain, tmp_path):
    assert get_losses(retrain(output=tmp_path / "fp32", fp32=True)) == pytest.approx(get_losses(run), 0.01)


def test_tensorboard_gets_the_learning_curve(retrain, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = retrain(output=tmp_path / "logged", log_with=("tensorboard",))
    events = reader.EventAccumulator(str(run.root / "logs/zsvqa")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(get_losses(run))


def test_epoch_log_line_names_model_and_config(data, tmp_path, monkeypatch, zsvqa):
    monkeypatch.setattr("zsvqa_hf.training.loop._LOG_INTERVAL_SECONDS", 0)
    flags = "--data", data.root, "--config", "zero_shot", "--model", "bow", "--epochs", 1, "--output", tmp_path
    assert "bow on zero_shot, epoch 1 of 1: loss" in zsvqa("train", *flags).err


def test_string_ids_are_preserved(data, tiny_encoder, tmp_path):
    paths = data.image_paths()
    columns = ["question_id", "image_id", "question", "question_type", "answer"]
    with (tmp_path / "rows.jsonl").open("w") as file:
        for split in "train", "validation":
            for row in data.read("standard", split, columns).to_pylist():
                texts = {"question_id": f"q{row['question_id']}", "image_id": f"i{row['image_id']}"}
                print(json.dumps(row | texts | {"split": split, "image": paths[row["image_id"]]}), file=file)
    zsvqa_hf.prepare(tmp_path / "rows.jsonl", tmp_path / "data")
    run = train(tmp_path / "data", "standard", "bow_resnet", tmp_path / "run", epochs=1, image_encoder=tiny_encoder)
    rows = Prepared.open(tmp_path / "data").read("standard", "validation")
    assert rows["image_id"].type == pa.string()
    assert [prediction.question_id for prediction in run.read_predictions()] == rows["question_id"].to_pylist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "lstm"], "Choose from lstm_vgg, bow_resnet"),
        (["--config", "zeroshot"], "Choose from standard"),
        (["--epochs", "0"], "--epochs is 0"),
        (["--learning-rate", "nan"], "--learning-rate is nan"),
        (["--learning-rate", "1e37"], "smaller --learning-rate"),
        (["--seed", "-1"], "--seed is -1"),
        (["--text-encoder", "bert"], "--text-encoder does not apply to bow"),
        pytest.param(["--gpu-decoding"], "with a JPEG engine", marks=pytest.mark.skipif(GPU, reason="it may have one")),
        (["--log-with", "tensorbored"], "no tracker 'tensorbored'"),
        (["--model", "lstm_vgg", "--image-encoder", "/no/such/model"], "--image-encoder resnet18"),
    ],
)
def test_invalid_option_raises_one_error_and_leaves_directory_usable(data, zsvqa, tmp_path, flags, message):
    command = "train", "--data", data.root, "--config", "zero_shot", "--model", "bow", "--output", tmp_path
    failed = zsvqa(*command, *flags)
    assert failed.code == 1
    assert message in failed.err
    assert "bow on zero_shot, test split, epoch 1 of 1" in zsvqa(*command, "--epochs", 1).out


def test_train_script_matches_train_command(zsvqa):
    script = subprocess.run([sys.executable, ROOT / "train.py", "--help"], capture_output=True, text=True, check=True)
    assert script.stdout.split() == zsvqa("train", "--help").out.split()


def test_finished_run_is_returned_unmodified(run, data, tiny_encoder):
    before = {path: path.stat().st_mtime_ns for path in run.root.iterdir()}
    assert train(data, "zero_shot", "bow_resnet", run.root, epochs=6, image_encoder=tiny_encoder).record == run.record
    assert {path: path.stat().st_mtime_ns for path in run.root.iterdir()} == before


def test_record_contains_device_and_no_absolute_path(run, tiny_encoder):
    record = json.loads((run.root / "run.json").read_text())
    assert record["settings"]["image_encoder"] == f"./{Path(tiny_encoder).name}"
    if not torch.cuda.is_available():
        precision = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
        assert (record["device"], record["precision"]) == ("cpu", precision)


def test_the_paired_configs_keep_the_last_epoch(data, tmp_path):
    run = train(data, "paired_seen", "bow", tmp_path, epochs=12, learning_rate=0.5)
    curve = [epoch.arithmetic_mpt for epoch in run.record.curve]
    assert run.record.best_epoch == 12 != 1 + np.argmax(curve)


def test_gradient_accumulation_matches_full_batch(retrain, tmp_path):
    full_batch, micro_batches = (
        retrain(output=tmp_path / str(n), epochs=2, fp32=True, gradient_accumulation=n) for n in (1, 3)
    )
    assert get_losses(micro_batches) == pytest.approx(get_losses(full_batch), 1e-4)


def test_a_finished_run_stores_no_weights_twice(data, tmp_path):
    train(data, "zero_shot", "bow", tmp_path, epochs=1)
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 1.2 * (tmp_path / "model.safetensors").stat().st_size


def test_lstm_default_batch_size_and_epochs_depend_on_row_count():
    lstm = MODELS["lstm_vgg"]
    assert [(lstm.get_default_batch_size(n), lstm.get_default_epochs(n)) for n in (1_115_299, 403_787, 5000)] == [
        (500, 20), (500, 20), (100, 40)
    ]  # fmt: skip


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_very_long_question_trains_within_memory_limit(tiny_encoder, tmp_path):
    rows = make_rows(1200, images=60)
    rows[0] |= {"question": "a " * 4999 + "?", "split": "train"}
    for image_id in range(1, 61):
        write_image(tmp_path / f"images/{image_id}.png", (image_id, 0, 0))
    zsvqa_hf.prepare(write_csv(tmp_path / "rows.csv", rows), tmp_path / "data")
    flags = ["--data", tmp_path / "data", "--config", "standard", "--model", "lstm_vgg", "--output", tmp_path / "run"]
    process = run_cli_process(
        *["train", *flags, "--epochs", 1, "--batch-size", 500, "--image-encoder", tiny_encoder],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30)),
    )
    assert process.returncode == 0, process.stderr
    assert "leaked" not in process.stderr  # as triton says at exit, unless the last collection runs


def test_out_of_memory_raises_one_error(data, tmp_path, monkeypatch):
    monkeypatch.setattr(MODELS["bow"], "compute_loss", lambda *_: torch.empty(1 << 50))
    with pytest.raises(ZsvqaError, match=r"ran out of memory.*`batch_size=`"):
        train(data, "zero_shot", "bow", tmp_path)


def test_multiple_references_use_soft_accuracy_for_dev_set_and_result(tmp_path):
    votes = {"train": ["red"] * 6 + ["blue"] * 4, "val": ["red"] * 2 + ["blue"] * 8}
    rows = [row | {"answer": votes[row["split"]][2], "answers": votes[row["split"]]} for row in make_rows()]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    run = train(
        zsvqa_hf.prepare(tmp_path / "rows.json", tmp_path / "data"), "standard", "bow", tmp_path / "run", epochs=1
    )
    assert (run.record.curve[0].accuracy, run.metrics()["accuracy"]) == (100, pytest.approx(60))  # two votes of ten


def test_only_word_folds_derive_their_own_random_seed(tmp_path):
    class SeedRecorder(torch.nn.Module):
        image_encoder = None

        def __init__(self, vocabulary, image_size):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.zeros(len(vocabulary.answers)))
            self.register_buffer("seed", torch.tensor(list(torch.initial_seed().to_bytes(8))))

        def forward(self, words, images):
            return self.logits.expand(len(words), -1)

    prepared = zsvqa_hf.prepare(write_csv(tmp_path / "rows.csv", make_rows(900)), tmp_path / "data", folds=2)
    seeds = {}
    for config in "standard", "word_fold_0", "word_fold_1":
        for seed in 0, 1:
            run = train(prepared, config, SeedRecorder, tmp_path / f"{config}-{seed}", seed=seed, epochs=1)
            assert run.record.spec.seed == seed
            seeds[config, seed] = int.from_bytes(load_file(run.root / "model.safetensors")["seed"].tolist())
    assert (seeds["standard", 0], seeds["standard", 1]) == (0, 1)
    assert len(set(seeds.values())) == 6


def test_references_beyond_answer_cap_are_counted_and_reported(data, run, tmp_path, monkeypatch):
    monkeypatch.setattr("zsvqa_hf.models.classifier.MAX_ANSWERS", 3)
    capped_run = train(data, "zero_shot", "bow", tmp_path, epochs=1)
    answers = {split: data.read("zero_shot", split)["answer"].to_pylist() for split in ("train", "validation", "test")}
    capped = set(answers.pop("train")) - set(capped_run.read_vocabulary().answers)
    expected = {split: sum(answer in capped for answer in references) for split, references in answers.items()}
    assert capped_run.record.capped_answer_counts == expected
    assert capped_run.metrics() == zsvqa_hf.score(tmp_path, data=data)
    for split, row_count in ("test", expected["test"]), ("validation+test", sum(expected.values())):
        warnings = zsvqa_hf.score(tmp_path, data=data, split=split)["warnings"]
        (message,) = (warning["message"] for warning in warnings if warning["code"] == "answer_cap")
        assert f" {row_count} questions" in message
    assert "answer_cap" not in [warning["code"] for warning in run.metrics()["warnings"]]
