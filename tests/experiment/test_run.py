"""`zsvqa run`, from a source to the summary."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import run_cli_process
from support.corpora import make_rows, read_fingerprints, write_tdiuc

import zsvqa_hf

pytestmark = pytest.mark.slow

NETWORK = """
import torch

class bow(torch.nn.Module):
    image_encoder = None

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.prior = torch.nn.Parameter(torch.full([len(vocabulary.answers)], {initial_value}))

    def forward(self, words, images):
        return self.prior.expand(len(words), -1)
"""
ONE_EPOCH = ["--models", "bow", "--configs", "standard", "--epochs", "1"]


def read_seeds(directory):
    records = directory.glob("*/run.json")
    return {path.parent.name: json.loads(path.read_text())["settings"]["seed"] for path in records}


@pytest.mark.downloads
def test_demo_prints_one_screen_and_second_call_trains_nothing(tmp_path):
    first = run_cli_process("run", "demo", "--epochs", "1", cwd=tmp_path)
    assert first.returncode == 0, first.stderr
    lines = first.stdout.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    for text in ("bow_resnet", "bow", "standard", "zero-shot", "unseen", "synthetic", "report.html"):
        assert text in first.stdout
    assert "synthetic" in (tmp_path / "zsvqa-demo/report.html").read_text()

    modified = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
    assert len({path.parent for path in modified}) == 16
    windows = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "cp1252"}
    second = run_cli_process("run", "demo", "--epochs", "1", cwd=tmp_path, **windows)
    assert second.stdout == first.stdout.replace("─", "-")
    assert all(path.stat().st_mtime_ns == time for path, time in modified.items())


def test_only_image_models_require_images(zsvqa, source, tmp_path):
    assert zsvqa("run", source, tmp_path / "out", "--models", "bow", "--configs", "standard,zero_shot_strict").code == 0
    assert sorted(path.name for path in (tmp_path / "out/runs").iterdir()) == ["standard", "zero_shot_strict"]
    result = zsvqa("run", source, tmp_path / "out", "--models", "img")
    assert result.code == 1 and "--images DIR" in result.err


def test_image_changed_between_calls_invalidates_the_run(demo_source, tiny_encoder, tmp_path):
    source = shutil.copytree(demo_source, tmp_path / "source")
    options = {"models": "img", "configs": "standard", "image_encoder": tiny_encoder, "epochs": 1}
    data = zsvqa_hf.run(source, tmp_path / "out", **options)["data"]
    with Path(min(zsvqa_hf.Prepared.open(data).image_paths().values())).open("ab") as file:
        file.write(b"\0")
    with pytest.raises(zsvqa_hf.ZsvqaError, match="an image file has changed"):
        zsvqa_hf.run(source, tmp_path / "out", **options)


def test_training_options_reach_the_run(source, tmp_path):
    options = {"learning_rate": 0.5, "batch_size": 7, "epochs": 2, "fp32": True}
    [run] = zsvqa_hf.run(source, tmp_path / "out", models="bow", configs="standard", **options)["runs"]
    record = json.loads((run.root / "run.json").read_text())
    assert [record["settings"][name] for name in ("learning_rate", "batch_size", "epochs")] == [0.5, 7, 2]
    assert record["precision"] == "fp32"


def test_split_with_runs_is_never_replaced(zsvqa, source, tmp_path):
    command = ["run", source, tmp_path / "out", *ONE_EPOCH]
    assert zsvqa(*command).code == 0
    fingerprints = read_fingerprints(tmp_path / "out/data")
    assert "its settings changed" in zsvqa(*command, "--split-seed", "1").err
    write_tdiuc(source, make_rows(seed=1))
    assert "its source changed" in zsvqa(*command).err
    assert read_fingerprints(tmp_path / "out/data") == fingerprints


def test_run_directory_is_independent_of_seed_order(zsvqa, source, tmp_path):
    out = tmp_path / "out"
    assert zsvqa("run", source, out, *ONE_EPOCH, "--seed", "2").code == 0
    assert read_seeds(out / "runs/standard") == {"bow-seed2": 2}
    result = zsvqa("run", source, out, *ONE_EPOCH, "--seeds", "0,1", "2")
    assert read_seeds(out / "runs/standard") == {"bow": 0, "bow-seed1": 1, "bow-seed2": 2}
    assert "1 of 3 runs were already trained" in result.err and "3 seeds" in " ".join(result.out.split())


def test_existing_run_is_found_by_its_record(zsvqa, source, tmp_path):
    runs = tmp_path / "out/runs/standard"
    assert zsvqa("run", source, tmp_path / "out", *ONE_EPOCH, "--seed", "2").code == 0
    shutil.move(runs / "bow-seed2", runs / "bow")  # the directory of seed 0
    assert zsvqa("run", source, tmp_path / "out", *ONE_EPOCH, "--seeds", "0", "2").code == 0
    assert read_seeds(runs) == {"bow": 2, "bow-seed0": 0}
    shutil.move(runs / "bow", runs / "renamed")
    assert "2 of 2 runs" in zsvqa("run", source, tmp_path / "out", *ONE_EPOCH, "--seeds", "0", "2").err


def test_report_covers_finished_runs_and_separates_models_of_one_name(source, tmp_path):
    out, models = tmp_path / "out", [f"{tmp_path / name}.py:bow" for name in "ab"]
    for name, initial_value in ("a", 0.0), ("b", 1.0):
        (tmp_path / f"{name}.py").write_text(NETWORK.format(initial_value=initial_value))
    zsvqa_hf.run(source, out, models="bow", configs=["standard", "zero_shot"], epochs=1)
    record = json.loads((out / "runs/standard/bow/run.json").read_text())
    (out / "runs/standard/interrupted").mkdir()
    (out / "runs/standard/interrupted/run.json").write_text(json.dumps(record | {"finished": False}))

    names = [run.root.name for run in zsvqa_hf.run(source, out, models=models, configs="standard", epochs=1)["runs"]]
    header = (out / "tables/table4.md").read_text("utf-8").splitlines()[2]
    assert (header.count("standard validation"), header.count("zero_shot test")) == (3, 1)
    assert "bow" in (out / "tables/gap.csv").read_text("utf-8")
    reordered = zsvqa_hf.run(source, tmp_path / "other", models=models[::-1], configs="standard", epochs=1)
    assert [run.root.name for run in reordered["runs"]] == names[::-1] and len({"bow", *names}) == 3


def test_unavailable_config_is_skipped_unless_requested(zsvqa, tmp_path):
    rows = [f"{k},{k},Is the thing{k if k % 6 == 0 else ''} red?,{'yes' if k % 2 else 'no'}" for k in range(120)]
    (tmp_path / "rows.csv").write_text("\n".join(["question_id,image_id,question,answer", *rows]))
    command = ["run", tmp_path / "rows.csv", tmp_path / "out", "--models", "bow", "--epochs", "1"]
    result = zsvqa(*command)
    assert result.code == 0 and "Skipping word_fold" in result.err
    assert "has no config paired_seen" in zsvqa(*command, "--configs", "paired_seen").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo out --models vit", "bow_resnet"),
        ("demo out --configs vit", "zero_shot_strict"),
        ("demo out --seeds 0 one", "--seeds takes integers"),
        ("demo out --seeds 0 --seed 1", "not both"),
        ("demo out --models bow --lora-rank 4", "--lora-rank applies to none of the models"),
        ("demo out --models bow --epochs 0", "above 0"),
        ("demo out --models bow missing.py:Net", "missing.py does not exist"),
        ("demo out --models bow img --image-encoder .", "config.json"),
        ("--models bow demo out", "Name it first"),
        ("out --train a.csv", "the directory as --output"),
        ("demo out --output other", "given twice"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_work(zsvqa, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = zsvqa("run", *arguments.split())
    assert result.code == 1 and message in result.err
    assert not list(tmp_path.iterdir())
