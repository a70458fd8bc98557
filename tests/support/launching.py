"""Starting processes, alone or under `accelerate launch`, and reading the events that `spy.py` logged."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

SPY = Path(__file__).with_name("spy.py")
SMALL_LSTM = Path(__file__).with_name("small_lstm.py")
RESULT_FILES = ["run.json", "model.safetensors", "predictions.json", "validation_predictions.json", "metrics.json"]


def start_process(directory, *command, cache="cache", processes=1, gpus=False, precision="no"):
    """Start Python on the CPU, unless `gpus`. With `gpus="nccl"`, even one process joins a process group."""
    launcher = []
    if processes > 1 or gpus == "nccl":
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", processes]
        launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
        if processes == 1:  # Accelerate's launcher rejects one process
            launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
    environment = os.environ | {"ZSVQA_CACHE": str(directory / cache), "OMP_NUM_THREADS": "1"}
    environment |= {"ACCELERATE_MIXED_PRECISION": precision} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    command = [sys.executable, *map(str, [*launcher, *command])]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def start_spy(directory, name, mode, jobs, *, small_lstm=False, **options):
    (directory / name).mkdir()
    (directory / name / "plan.json").write_text(json.dumps(jobs))
    scripts = [SMALL_LSTM, SPY] if small_lstm else [SPY]
    return start_process(directory, *scripts, mode, directory / name / "plan.json", directory / name, **options)


def wait_for_process(process, *, killed=False):
    output = process.communicate(timeout=900)[0]
    assert bool(process.returncode) == killed, output
    return output


def read_spy_log(directory, run, event_type, rank=0):
    events = map(json.loads, (directory / f"{rank}.jsonl").read_text().splitlines())
    return [event["value"] for event in events if (event["run"], event["kind"]) == (run, event_type)]


def read_results(directory):
    return {name: (directory / name).read_bytes() for name in RESULT_FILES if (directory / name).exists()}
