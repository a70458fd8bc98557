"""Distributing an experiment's runs over the ranks of a launcher and over independent jobs."""

import json
import logging
import signal
import time

import pytest
from support.launching import read_results, start_process, wait_for_process

import zsvqa_hf

pytestmark = pytest.mark.slow

NETWORKS = """
import os, pathlib, time
import torch

class Prior(torch.nn.Module):
    image_encoder = None

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.prior = torch.nn.Parameter(torch.rand(len(vocabulary.answers)))

    def forward(self, words, images):
        return self.prior.expand(len(words), -1)

class Broken(Prior):
    def forward(self, words, images):
        raise KeyError("a bug in the model")

class Rendezvous(Prior):
    '''Waits until two processes are training, so that no process can take every run.'''

    def __init__(self, vocabulary, image_size):
        super().__init__(vocabulary, image_size)
        if directory := os.environ.get("RENDEZVOUS"):
            pathlib.Path(directory, str(os.getpid())).touch()
            deadline = time.monotonic() + 300
            while len(os.listdir(directory)) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
"""


@pytest.fixture
def networks(tmp_path):
    (tmp_path / "networks.py").write_text(NETWORKS)
    return tmp_path / "networks.py"


@pytest.fixture
def rendezvous(tmp_path, monkeypatch):
    (tmp_path / "rendezvous").mkdir()
    monkeypatch.setenv("RENDEZVOUS", str(tmp_path / "rendezvous"))
    return tmp_path / "rendezvous"


def make_command(source, out, *models):
    options = ["--configs", "standard", "--epochs", "2", "--seeds", "0", "1", "--fp32"]
    return ["-m", "zsvqa_hf", "run", source, out, "--models", *models, *options]


def read_runs(out):
    return {path.parent.name: read_results(path.parent) for path in out.glob("runs/standard/*/metrics.json")}


def test_failed_run_is_listed_and_others_are_reported(zsvqa, source, networks, tmp_path):
    result = zsvqa(*make_command(source, tmp_path / "out", f"{networks}:Broken", "bow")[2:])
    assert result.code == 1 and "2 of 4 runs failed" in result.err
    assert "Broken-seed1: KeyError" in result.err and "a bug in the model" in result.err
    assert set(read_runs(tmp_path / "out")) == {"bow", "bow-seed1"}
    assert "bow" in (tmp_path / "out/report.html").read_text("utf-8")


def test_ranks_train_whole_runs_with_single_process_results(zsvqa, source, networks, rendezvous, tmp_path):
    models = [f"{networks}:Rendezvous", "bow", f"{networks}:Broken"]
    launched = start_process(tmp_path, *make_command(source, tmp_path / "two", *models), processes=2)
    output = wait_for_process(launched, killed=True)
    assert "2 of 6 runs failed" in output and output.count("Broken failed") == 1
    assert len(list(rendezvous.iterdir())) == 2 and (tmp_path / "two/report.html").is_file()
    assert zsvqa(*make_command(source, tmp_path / "one", *models[:2])[2:]).code == 0
    runs = read_runs(tmp_path / "two")
    assert len(runs) == 4 and runs == read_runs(tmp_path / "one")
    assert {json.loads(files["run.json"])["processes"] for files in runs.values()} == {1}


def test_concurrent_jobs_share_the_runs(source, networks, rendezvous, tmp_path):
    command = make_command(source, tmp_path / "out", f"{networks}:Rendezvous", "bow")
    outputs = list(map(wait_for_process, [start_process(tmp_path, *command) for _ in range(2)]))
    assert len(read_runs(tmp_path / "out")) == 4 and len(list(rendezvous.iterdir())) == 2
    assert any("report.html" in output for output in outputs)
    assert "Rendezvous" in (tmp_path / "out/report.html").read_text("utf-8")


def test_held_run_is_skipped_and_taken_up_after_its_job_is_killed(
    source, networks, rendezvous, tmp_path, monkeypatch, caplog
):
    model, out = f"{networks}:Rendezvous", tmp_path / "out"
    job = start_process(tmp_path, *make_command(source, out, model))
    while not any(rendezvous.iterdir()):
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.05)
    monkeypatch.delenv("RENDEZVOUS")
    monkeypatch.setattr(logging.getLogger("zsvqa_hf"), "propagate", True)
    options = {"models": model, "configs": "standard", "epochs": 2, "seeds": [0, 1], "fp32": True}
    with caplog.at_level(logging.INFO, "zsvqa_hf"):
        skipped = zsvqa_hf.run(source, out, **options)
    assert [run.root.name for run in skipped["runs"]] == ["Rendezvous-seed1"]
    assert "Other jobs are training 1 run" in caplog.text and not skipped["report"].exists()

    job.send_signal(signal.SIGKILL)
    wait_for_process(job, killed=True)
    finished = zsvqa_hf.run(source, out, **options)
    assert len(finished["runs"]) == 2 and finished["report"].is_file()
