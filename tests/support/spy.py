"""Runs `train` in a separate process, logs its events, and kills it at a specified step or write.

spy.py jobs JOBS.json DIRECTORY   run each job in order, optionally under `accelerate launch`
spy.py sweep JOB.json DIRECTORY   for each write of the job: kill it there, then resume it
"""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import timm  # noqa: F401  (once, before the forks)
import torch.fx.experimental.optimization
from accelerate import Accelerator

from zsvqa_hf.encoders import image_features
from zsvqa_hf.encoders.image_encoder import ImageEncoder
from zsvqa_hf.models.classifier import Examples
from zsvqa_hf.runtime import accelerator as accelerator_module
from zsvqa_hf.training.checkpoint import TrainingState
from zsvqa_hf.training.train import train


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def add_pre_hook(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (action(*args), original(*args, **options))[1])


class CpuInFp16(Accelerator):
    """Autocasts and scales the loss as on a GPU without bf16. Accelerate does neither on a CPU, though torch can."""

    def __init__(self, **options):
        super().__init__(**options)
        self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu", **self.scaler_handler.to_kwargs())


def run_job(job):
    train(**{"checkpoint_seconds": 0, "fp32": job["model"] == "bow_resnet"} | job)


def run_jobs(jobs, directory):
    log_file = (directory / f"{os.environ.get('RANK', 0)}.jsonl").open("a", buffering=1)

    def log_event(event_type, value):
        print(json.dumps({"run": Path(job["output"]).name, "kind": event_type, "value": value}), file=log_file)

    def log_batch(examples, rows, width):
        if not rows.is_cuda:  # reading them would break the capture of a graph
            log_event("trained" if torch.is_grad_enabled() else "answered", rows.tolist())
        if torch.is_grad_enabled() and next(steps) == last_step:
            kill_process()

    def log_write(event, args):
        writes = event in ("os.rename", "os.mkdir", "os.remove") or (event == "open" and args[2] & os.O_ACCMODE)
        if writes and str(args[0]).startswith(job["output"]):
            log_event("wrote", str(args[0]))

    add_pre_hook(Examples, "get_batch", log_batch)
    add_pre_hook(TrainingState, "save", lambda *_: next(saves) == last_save and kill_process())
    add_pre_hook(ImageEncoder, "encode", lambda encoder, pixels, device: log_event("encoded", len(pixels)))
    sys.addaudithook(log_write)
    for job in jobs:
        steps, last_step = count(), job.pop("die_at_step", None)
        saves, last_save = count(), job.pop("die_at_save", None)
        run_job(job)


def sweep_kill_points(job, directory):
    def run_in_fork(name, kill_index=None):
        """Return whether the child process was killed."""
        if pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            assert code in (0, -signal.SIGKILL)
            return code != 0
        os.environ["ZSVQA_CACHE"] = str(directory / name / "cache")
        fsync_counter = count()
        # Every atomic write calls fsync before its rename.
        add_pre_hook(os, "fsync", lambda _: next(fsync_counter) == kill_index and kill_process())
        add_pre_hook(ImageEncoder, "encode", log_encoded_count)
        run_job(job | {"output": directory / name / "run"})
        os._exit(0)

    def log_encoded_count(encoder, pixels, device):
        with Path(os.environ["ZSVQA_CACHE"]).with_name("encoded").open("a") as file:
            print(len(pixels), file=file)

    image_features._CPU_CHUNK = 50  # smaller chunks would only repeat equivalent kill points
    run_in_fork("unbroken")
    for index in count():
        if not run_in_fork(f"killed-{index}", index):
            return
        run_in_fork(f"killed-{index}")


if __name__ == "__main__":
    if os.environ["ACCELERATE_MIXED_PRECISION"] == "fp16" and not torch.cuda.is_available():
        accelerator_module.Accelerator, accelerator_module.get_half_dtype = CpuInFp16, lambda device: torch.float16
    {"jobs": run_jobs, "sweep": sweep_kill_points}[sys.argv[1]](
        json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3])
    )
