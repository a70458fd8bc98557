"""Backward compatibility with release 0.1.0, commit 0f830bc, which wrote every file under `format_1/`."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

import zsvqa_hf

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A copy of the fixtures. Its `attached/` is `prepared/` with the images attached."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format_1")
    monkeypatch.setenv("ZSVQA_CACHE", str(directory / "cache"))
    monkeypatch.chdir(directory)
    zsvqa_hf.prepare("prepared", "attached", images="images.zip")
    return directory


def read_json(path):
    return json.loads(Path(path).read_text())


def read_fingerprints(directory):
    configs = read_json(Path(directory, "manifest.json"))["configs"]
    return {name: config["fingerprint"] for name, config in configs.items()}


@pytest.mark.parametrize("directory_name", ["prepared", "export"])
def test_load_dataset_reads_all_splits(working_directory, directory_name):
    path = str(working_directory / directory_name)
    dataset = datasets.load_dataset(path, "zero_shot", cache_dir=working_directory / "hf")
    assert dataset.num_rows == {"train": 74, "validation": 13, "test": 19}


def test_prepared_directory_passes_audit(working_directory, zsvqa):
    assert zsvqa("audit", "prepared").code == 0
    assert read_fingerprints("prepared").items() <= read_fingerprints("attached").items()


def test_prepare_reproduces_stored_fingerprints(working_directory):
    zsvqa_hf.prepare("questions.csv", "new")
    assert read_fingerprints("prepared").items() <= read_fingerprints("new").items()


def test_score_reproduces_stored_metrics(working_directory, zsvqa):
    actual = json.loads(zsvqa("score", "--data", "prepared", "--pred_ann", "run", "--json").out)
    expected = read_json("run/metrics.json")
    for metric in "accuracy", "arithmetic_mpt", "normalized_harmonic_mpt":
        assert actual[metric] == pytest.approx(expected[metric], abs=1e-6)


def test_score_reproduces_sample_from_stored_metadata(working_directory, zsvqa):
    result = json.loads(zsvqa("score", "--data", "prepared", "--pred_ann", "sample.json", "--json").out)
    assert (result["count"], result["arithmetic_mpt"]) == (8, pytest.approx(12.5))
    assert "sample:4-per-type,seed-0" in result["signature"]


def test_predict_reproduces_predictions_from_cached_features(working_directory, zsvqa):
    def read_cache_keys():
        return {path: path.read_bytes() for path in working_directory.glob("cache/features/*/keys.bin")}

    stored_keys = read_cache_keys()
    assert zsvqa("predict", "run", "--data", "attached", "--output", "new.json").code == 0
    assert read_json("new.json") == read_json("run/predictions.json")
    assert read_cache_keys() == stored_keys


def test_predict_leaves_finished_predictions_unchanged(working_directory, zsvqa):
    assert zsvqa("predict", "run", "--data", "attached", "--per-type", 4, "--output", "sample.json").code == 0
    assert Path("sample.json").read_bytes() == (FIXTURE_DIRECTORY / "sample.json").read_bytes()


def test_train_resumes_from_stored_checkpoint(working_directory):
    zsvqa_hf.train(zsvqa_hf.Prepared.open("attached"), "zero_shot", "bow_resnet", "run", epochs=3)
    stored_losses = [epoch["loss"] for epoch in read_json(FIXTURE_DIRECTORY / "run/run.json")["curve"]]
    losses = [epoch["loss"] for epoch in read_json("run/run.json")["curve"]]
    assert losses == [*stored_losses, pytest.approx(1.3908, abs=0.01)]  # the third epoch's loss at 0f830bc
