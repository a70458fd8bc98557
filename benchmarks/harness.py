"""Shared benchmark utilities: timing, the cached synthetic corpus, and checking measurements against targets."""

import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
ROOT = BENCHMARK_DIRECTORY.parent
ZSVQA = (sys.executable, "-m", "zsvqa_hf")


@dataclass
class ResourceUsage:
    wall_seconds: float
    peak_gigabytes: float  # resident memory
    cpu_seconds: float


def run_process(*command: object, repeats: int = 1) -> ResourceUsage:
    """Run `command` `repeats` times, and return the resource usage of the fastest run."""
    usages = []
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # cache bytecode, as a normal installation does
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Command failed: {' '.join(map(str, command))}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        usages.append(ResourceUsage(time.perf_counter() - start, peak_bytes / 1e9, usage.ru_utime + usage.ru_stime))
    return min(usages, key=lambda usage: usage.wall_seconds)


def time_call(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum wall time of `repeats` calls, in seconds."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def get_synthetic_corpus(scale: float = 1, seed: int = 0) -> Path:
    """Return the directory of a synthetic corpus of `scale` times TDIUC's size, which is generated on first use."""
    generator = BENCHMARK_DIRECTORY / "corpus.py"
    version = zlib.crc32(generator.read_bytes())
    directory = Path(tempfile.gettempdir()) / "zsvqa-benchmarks" / f"scale-{scale:g}-seed-{seed}-{version:08x}"
    if not directory.exists():
        staging_directory = directory.with_name(f"{directory.name}-{os.getpid()}")
        # Use a subprocess, because later child processes inherit this process's peak memory.
        run_process(sys.executable, generator, staging_directory, "--scale", scale, "--seed", seed)
        staging_directory.rename(directory)
    return directory


class TargetChecker:
    """Prints each measurement with its target, and records whether any target was missed."""

    def __init__(self) -> None:
        self.has_failed = False

    def check(self, description: str, passed: bool) -> None:
        print(f"{'ok    ' if passed else 'MISSED'} {description}", flush=True)
        self.has_failed |= not passed

    def check_speedup(self, workload: str, *, optimized: float, baseline: float, target: float) -> None:
        """Check that `baseline / optimized` is at least `target`. Both are durations in seconds."""
        speedup = baseline / optimized
        description = f"{workload}: {optimized:.4g} s against {baseline:.4g} s, {speedup:.2f}x (target {target:g}x)"
        self.check(description, speedup >= target)

    def exit(self) -> None:
        """Exit with status 1 if a target was missed, and otherwise 0."""
        sys.exit(self.has_failed)


class Throughput(NamedTuple):
    """The items per second of zsvqa-hf and of the baseline on one workload, and the target for their ratio."""

    workload: str
    optimized: float
    baseline: float
    target: float


def check_throughputs(throughputs: Iterable[Throughput]) -> None:
    checker = TargetChecker()
    for workload, optimized, baseline, target in throughputs:
        speedup = optimized / baseline
        description = f"{workload}: {optimized:,.1f} against {baseline:,.1f}, {speedup:.1f}x (target {target:g}x)"
        checker.check(description, speedup >= target)
    checker.exit()
