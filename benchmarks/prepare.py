"""Time `zsvqa prepare` as a process: against baseline_split.py, repeated, with word folds, and with many types.

python benchmarks/prepare.py [--seeds 0 1 2] [--scale 1] [--tenfold]
"""

import argparse
import csv
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from corpus import TYPES, generate
from harness import BENCHMARK_DIRECTORY, ZSVQA, ResourceUsage, TargetChecker, get_synthetic_corpus, run_process

TABLE_ROW_COUNT, LARGE_TYPE_COUNT = 200_000, 200


def measure_prepare(source: Path, *options: str) -> ResourceUsage:
    with tempfile.TemporaryDirectory() as output_directory:
        return run_process(*ZSVQA, "prepare", source, output_directory, *options)


def check_corpus(checker: TargetChecker, scale: float, seed: int) -> ResourceUsage:
    """Check writing and auditing all configs, and return the resource usage with the default thresholds."""
    source = get_synthetic_corpus(scale, seed)
    baseline = run_process(sys.executable, BENCHMARK_DIRECTORY / "baseline_split.py", source)
    for thresholds in ("paper", "auto"):
        with tempfile.TemporaryDirectory() as output_directory:
            command = (*ZSVQA, "prepare", source, output_directory, "--thresholds", thresholds)
            usage, repeated = run_process(*command), run_process(*command, repeats=3)
            rows = json.loads(Path(output_directory, "manifest.json").read_bytes())["configs"]["zero_shot"]["rows"]
        label, held_out_count = f"seed {seed}, {thresholds} thresholds", rows["validation"] + rows["test"]
        checker.check_speedup(label, optimized=usage.wall_seconds, baseline=baseline.wall_seconds, target=7)
        memory = f"{usage.peak_gigabytes:.2f} GB against {baseline.peak_gigabytes:.2f} GB"
        checker.check(f"{label}: {memory} (target 2 GB)", usage.peak_gigabytes < 2)
        checker.check(
            f"{label}: {held_out_count:,} held-out rows (published: 173,053)", held_out_count >= 173_053 * scale
        )
        checker.check(f"{label}: repeated in {repeated.wall_seconds:.2f} s (target 1 s)", repeated.wall_seconds <= 1)
    return usage


def check_folds(checker: TargetChecker, scale: float, seed: int, baseline: ResourceUsage) -> None:
    """Compare `prepare --folds 6` with `baseline`, the resource usage without folds."""
    usage = measure_prepare(get_synthetic_corpus(scale, seed), "--folds", "6")
    checker.check(
        f"six folds: {usage.wall_seconds:.1f} s against {baseline.wall_seconds:.1f} s (limit 2x); CPU time "
        f"{usage.cpu_seconds:.1f} s against {baseline.cpu_seconds:.1f} s",
        usage.wall_seconds <= 2 * baseline.wall_seconds,
    )
    checker.check(f"six folds: {usage.peak_gigabytes:.2f} GB (limit 2.5 GB)", usage.peak_gigabytes <= 2.5)


def write_table(path: Path, row_count: int, type_count: int, seed: int) -> None:
    """Write `row_count` rows, each with a distinct image, and assign them round-robin to `type_count` types."""
    rows = generate(row_count / sum(question_type.question_count for question_type in TYPES.values()), seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["question_id", "image_id", "question_type", "question", "answer"])
        pairs = enumerate(zip(rows.question, rows.answer, strict=True))
        writer.writerows((index, index, f"type_{index % type_count}", *pair) for index, pair in pairs)


def check_many_types(checker: TargetChecker, scale: float, seed: int) -> None:
    """Check that memory grows with the row count, and not with the product of the type and image counts."""
    row_count, usages = round(TABLE_ROW_COUNT * scale), []
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
        for type_count in (len(TYPES), LARGE_TYPE_COUNT):
            pool.submit(write_table, path := Path(scratch, f"{type_count}.csv"), row_count, type_count, seed).result()
            usages.append(measure_prepare(path))
    few_types, many_types = usages
    checker.check(
        f"{row_count:,} rows of {LARGE_TYPE_COUNT} types: {many_types.peak_gigabytes:.2f} GB and "
        f"{many_types.wall_seconds:.1f} s, against {few_types.peak_gigabytes:.2f} GB and "
        f"{few_types.wall_seconds:.1f} s for {len(TYPES)} types (limit 1.25x the memory)",
        many_types.peak_gigabytes <= 1.25 * few_types.peak_gigabytes,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--scale", type=float, default=1, help="a multiple of TDIUC's size; the targets are for 1")
    parser.add_argument("--tenfold", action="store_true", help="also at ten times the size, which takes 10 GB")
    args, checker = parser.parse_args(), TargetChecker()
    for seed in args.seeds:
        usage = check_corpus(checker, args.scale, seed)
    check_folds(checker, args.scale, seed, usage)
    check_many_types(checker, args.scale, seed)
    if args.tenfold:
        large = measure_prepare(get_synthetic_corpus(10 * args.scale, seed))
        print(f"ten times the rows: {large.wall_seconds:.0f} s, {large.peak_gigabytes:.1f} GB")
        for unit, ratio in (
            ("time", large.wall_seconds / usage.wall_seconds),
            ("memory", large.peak_gigabytes / usage.peak_gigabytes),
        ):
            checker.check(f"ten times the rows: {ratio:.1f} times the {unit}", ratio <= 11)
    checker.exit()


if __name__ == "__main__":
    main()
