"""Real processes on the CPU: two at once, and killed with SIGKILL."""

import json
import math
import os
import sys

import pytest
from support import ROOT
from support.launching import SMALL_LSTM, read_results, read_spy_log, start_process, start_spy, wait_for_process

from zsvqa_hf.models.recipe import Recipe
from zsvqa_hf.runs import Run
from zsvqa_hf.training.data import read_training_splits

pytestmark = pytest.mark.slow

STEPS_BETWEEN_SAVES = Recipe.steps_between_saves


@pytest.fixture(scope="module")
def job(data, tiny_encoder):
    return {"data": str(data.root), "config": "zero_shot", "image_encoder": tiny_encoder, "epochs": 2}


@pytest.fixture(scope="module")
def launch_directory(data, job, tmp_path_factory):
    """One job under one process and under two. The two then train the LSTM twice, and are killed the second time."""
    directory = tmp_path_factory.mktemp("launches")
    rows = len(read_training_splits(data, "standard").train)
    # An odd batch, and a last batch of one row, which leaves the second process with nothing.
    odd_batch_size = next(size for size in range(21, rows + 1, 2) if (rows - 1) % size == 0)
    launches = []
    for name, processes in ("one", 1), ("two", 2):
        jobs = [
            job
            | {
                "model": "bow_resnet",
                "config": "standard",
                "batch_size": odd_batch_size,
                "output": f"{directory}/{name}/linear",
            }
        ]
        if processes > 1:
            size = math.ceil(data.get_config("zero_shot").rows["train"] / (STEPS_BETWEEN_SAVES + 5))
            lstm = job | {"model": "lstm_vgg", "batch_size": size, "epochs": 1}
            jobs += [lstm | {"output": f"{directory}/two/unbroken"}]
            jobs += [lstm | {"output": f"{directory}/two/killed", "die_at_step": STEPS_BETWEEN_SAVES + 1}]
        launches.append(
            start_spy(directory, name, "jobs", jobs, small_lstm=True, cache=f"{name}/cache", processes=processes)
        )
    wait_for_process(launches[0])
    assert "SIGKILL" in wait_for_process(launches[1], killed=True)
    return directory


def test_two_processes_shard_the_single_process_batches(launch_directory):
    single_process = read_spy_log(launch_directory / "one", "linear", "trained")
    first, second = (read_spy_log(launch_directory / "two", "linear", "trained", rank) for rank in (0, 1))
    assert len(single_process[0]) % 2 == len(single_process[-1]) == 1
    assert [batch[: (len(batch) + 1) // 2] for batch in single_process] == first
    assert [batch[(len(batch) + 1) // 2 :] or batch for batch in single_process] == second
    single, distributed = (Run.open(launch_directory / name / "linear") for name in ("one", "two"))
    assert [epoch.loss for epoch in distributed.record.curve] == pytest.approx(
        [epoch.loss for epoch in single.record.curve], 1e-5
    )
    assert distributed.read_predictions() == single.read_predictions()
    assert distributed.metrics() == single.metrics()
    assert (single.record.processes, distributed.record.processes) == (1, 2)


def test_two_processes_predict_each_row_once(launch_directory, data):
    first, second = (read_spy_log(launch_directory / "two", "linear", "answered", rank) for rank in (0, 1))
    rows = read_training_splits(data, "standard")
    assert first and second
    expected = 2 * list(range(len(rows.dev))) + list(range(len(rows.reported)))
    assert sorted(row for batch in first + second for row in batch) == sorted(expected)


def test_two_processes_encode_each_image_once(launch_directory):
    first, second = (sum(read_spy_log(launch_directory / "two", "linear", "encoded", rank)) for rank in (0, 1))
    assert first and second
    assert first + second == sum(read_spy_log(launch_directory / "one", "linear", "encoded"))


def test_only_main_process_writes_run_directory(launch_directory):
    assert read_spy_log(launch_directory / "two", "linear", "wrote", 0)
    assert not read_spy_log(launch_directory / "two", "linear", "wrote", 1)


def test_two_processes_killed_within_an_epoch_resume_exactly(launch_directory):
    jobs = json.loads((launch_directory / "two/plan.json").read_text())[-1]
    del jobs["die_at_step"]
    flags = [part for name, value in jobs.items() for part in (f"--{name.replace('_', '-')}", value)]
    output = wait_for_process(
        start_process(launch_directory, SMALL_LSTM, ROOT / "train.py", *flags, cache="two/cache", processes=2)
    )
    assert (
        output.count("lstm_vgg on zero_shot: resuming in epoch 1")
        == output.count("lstm_vgg on zero_shot, test split")
        == 1
    )
    assert read_results(launch_directory / "two/killed") == read_results(launch_directory / "two/unbroken")


def test_concurrent_runs_share_one_feature_cache(launch_directory, job, tmp_path):
    jobs = json.loads((launch_directory / "one/plan.json").read_text())[0]
    for process in [
        start_spy(tmp_path, name, "jobs", [jobs | {"output": f"{tmp_path}/{name}/linear"}]) for name in "ab"
    ]:
        wait_for_process(process)
    encoded = [
        sum(read_spy_log(directory, "linear", "encoded"))
        for directory in (tmp_path / "a", tmp_path / "b", launch_directory / "one")
    ]
    assert encoded[0] + encoded[1] == encoded[2]
    assert (
        read_results(tmp_path / "a/linear")
        == read_results(tmp_path / "b/linear")
        == read_results(launch_directory / "one/linear")
    )


COUNT_GLOO_THREADS = """
import atexit, sys, time
from pathlib import Path

def count_gloo_threads():
    try:
        return sum("gloo" in (thread / "comm").read_text() for thread in Path("/proc/self/task").iterdir())
    except OSError:  # one ended just now
        return count_gloo_threads()

@atexit.register  # first, and so it runs last
def count_at_exit():
    deadline = time.monotonic() + 10  # Linux may list a thread for a moment after it is joined
    while count_gloo_threads() and time.monotonic() < deadline:
        time.sleep(0.05)
    sys.stdout.write(f"Gloo threads: {active_count > 0} active, {count_gloo_threads()} at exit\\n")

import zsvqa_hf
zsvqa_hf.train(data=sys.argv[1], output=sys.argv[2], config="zero_shot", model="bow", epochs=1)
active_count = count_gloo_threads()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names in /proc")
def test_gloo_threads_stop_before_exit(data, tmp_path):
    """A thread that is still running can abort the process, so that a finished job sometimes exits with an error."""
    (script := tmp_path / "count.py").write_text(COUNT_GLOO_THREADS)
    output = wait_for_process(start_process(tmp_path, script, data.root, tmp_path / "run", processes=2))
    assert output.count("Gloo threads: True active, 0 at exit") == 2, output


def test_checkpoint_error_on_main_process_stops_all_processes(data, tmp_path):
    script = tmp_path / "full_disk.py"
    script.write_text(
        "import zsvqa_hf.cli, zsvqa_hf.training.checkpoint as c, sys\n"
        "def raise_disk_full(path, tensors): raise OSError(28, 'No space left on device', str(path))\n"
        "c.save_tensors = raise_disk_full; zsvqa_hf.cli.main(['train', *sys.argv[1:]])"
    )
    flags = "--data", data.root, "--config", "zero_shot", "--model", "bow", "--checkpoint-seconds", 0
    output = wait_for_process(
        start_process(tmp_path, script, *flags, "--output", tmp_path / "run", processes=2), killed=True
    )
    assert "checkpoint.safetensors: No space left on device" in output


def test_kill_at_any_write_resumes_exactly_and_reencodes_at_most_one_chunk(job, tmp_path):
    wait_for_process(start_spy(tmp_path, "sweep", "sweep", job | {"model": "bow_resnet", "batch_size": 64}))
    unbroken, killed = tmp_path / "sweep/unbroken", list(tmp_path.glob("sweep/killed-*"))
    images = sum(map(int, (unbroken / "encoded").read_text().split()))
    assert len(killed) > 12
    for directory in killed:
        assert read_results(directory / "run") == read_results(unbroken / "run"), directory.name
        assert sorted(os.listdir(directory / "run")) == sorted(os.listdir(unbroken / "run"))  # noqa: PTH208
        assert sum(map(int, (directory / "encoded").read_text().split())) <= images + 50
