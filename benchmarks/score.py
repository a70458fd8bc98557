"""Time `zsvqa score` as a process against baseline scripts, on TDIUC's files, a prepared split and VQA's files."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from harness import BENCHMARK_DIRECTORY, ZSVQA, TargetChecker, get_synthetic_corpus, run_process

import zsvqa_hf

BASELINE = (sys.executable, BENCHMARK_DIRECTORY / "baseline_score.py")
VQA_ROW_COUNT = 214_354  # of VQA v2's validation split
CONFIG = "paired_unseen"  # its test split has about as many rows as TDIUC's validation

Rows = list[dict[str, Any]]


def read_validation_rows(corpus: Path, directory: Path) -> Rows:
    return msgspec.json.decode((corpus / "Annotations/mscoco_val2014_annotations.json").read_bytes())["annotations"]


def make_tenfold_rows(corpus: Path, directory: Path) -> Rows:
    rows, id_offset = read_validation_rows(corpus, directory), 10**9
    return [
        row | {"question_id": row["question_id"] + k * id_offset, "image_id": row["image_id"] + k * id_offset}
        for k in range(10)
        for row in rows
    ]


def make_prepared_rows(corpus: Path, directory: Path) -> Rows:
    prepared = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(corpus, directory / "prepared"))
    rows = prepared.read(CONFIG, "test", ["question_id", "image_id", "question_type", "answer"]).to_pylist()
    template = read_validation_rows(corpus, directory)[0]
    return [template | {"answers": [template["answers"][0] | {"answer": row.pop("answer")}]} | row for row in rows]


def make_vqa_rows(corpus: Path, directory: Path) -> Rows:
    """Give each row ten references. As in VQA v2, all agree on a third of the rows, and about half on the rest."""
    rows, rng = read_validation_rows(corpus, directory)[:VQA_ROW_COUNT], np.random.default_rng(0)
    answers = np.array([row["answers"][0]["answer"] for row in rows], object)
    agrees = (rng.random((len(rows), 10)) < 0.5) | (rng.random((len(rows), 1)) < 1 / 3)
    votes = np.where(agrees, answers[:, None], rng.choice(answers, agrees.shape))
    for row, references in zip(rows, votes, strict=True):
        row["answers"] = [
            {"answer": a, "answer_confidence": "yes", "answer_id": k} for k, a in enumerate(references, 1)
        ]
        row["answer_type"] = row["question_type"]
    return rows


def write_inputs(make_rows: Callable[[Path, Path], Rows], corpus: Path, directory: Path) -> None:
    """Write annotations, and shuffled predictions with an accuracy of about 60%."""
    directory.mkdir()
    rows, rng = make_rows(corpus, directory), np.random.default_rng(0)
    order = rng.permutation(len(rows))
    answer_rows = np.where(rng.random(len(rows)) < 0.55, order, rng.permutation(len(rows)))
    predictions = [
        {"question_id": rows[row]["question_id"], "answer": rows[other]["answers"][0]["answer"]}
        for row, other in zip(order.tolist(), answer_rows.tolist(), strict=True)
    ]
    (directory / "annotations.json").write_text(json.dumps({"annotations": rows}))
    (directory / "predictions.json").write_text(json.dumps(predictions))


def capture_output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scorer", nargs="?", type=Path, help="src/evaluate_TDIUC.py of aioz-ai/ICCV19_VQA-CTI")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ten-times", action="store_true", help="Also check the growth to ten times TDIUC's size.")
    args = parser.parse_args()
    corpus, checker = get_synthetic_corpus(seed=args.seed), TargetChecker()
    answer_key = corpus / "answerkey.csv"

    def create_inputs(make_rows: Callable[[Path, Path], Rows]) -> tuple[Path, Path]:
        directory = Path(scratch, make_rows.__name__)
        with ProcessPoolExecutor(1) as pool:  # later child processes would inherit the peak memory
            pool.submit(write_inputs, make_rows, corpus, directory).result()
        return directory / "annotations.json", directory / "predictions.json"

    def build_file_flags(annotations: Path, predictions: Path) -> list[object]:
        return ["--gt_ann", annotations, "--pred_ann", predictions]

    def check_scoring(
        workload: str,
        flags: list[object],
        reference_command: list[object],
        target: float,
        baseline_command: list[object],
    ) -> None:
        result = json.loads(capture_output(*ZSVQA, "score", *flags, "--json"))
        expected = float(capture_output(*reference_command).split()[-1])
        checker.check(f"{workload}: accuracy {result['accuracy']:.3f}", abs(result["accuracy"] - expected) < 0.01)
        optimized = run_process(*ZSVQA, "score", *flags, repeats=5).wall_seconds
        baseline = run_process(*baseline_command, repeats=2).wall_seconds
        checker.check_speedup(
            f"{workload}, {result['count']:,} rows", optimized=optimized, baseline=baseline, target=target
        )

    def check_tdiuc_scoring(workload: str, flags: list[object], paths: tuple[Path, Path]) -> None:
        reference_command = [*BASELINE, "tdiuc", *paths, answer_key]
        baseline_command = (
            [sys.executable, args.scorer, *build_file_flags(*paths), "--answerkey", answer_key]
            if args.scorer
            else reference_command
        )
        check_scoring(workload, [*flags, "--answerkey", answer_key], reference_command, 4.9, baseline_command)

    with tempfile.TemporaryDirectory() as scratch:
        tdiuc_paths = create_inputs(read_validation_rows)
        check_tdiuc_scoring("TDIUC's files, with intervals", build_file_flags(*tdiuc_paths), tdiuc_paths)
        paths = create_inputs(make_prepared_rows)
        split = ["--data", paths[0].with_name("prepared"), "--config", CONFIG, "--split", "test"]
        check_tdiuc_scoring("a prepared split, with its breakdown", [*split, "--pred_ann", paths[1]], paths)
        paths = create_inputs(make_vqa_rows)
        check_scoring(
            "soft accuracy", build_file_flags(*paths), [*BASELINE, "vqa", *paths], 10, [*BASELINE, "vqa", *paths]
        )
        if args.ten_times:
            small, large = (
                run_process(*ZSVQA, "score", *build_file_flags(*paths))
                for paths in (tdiuc_paths, create_inputs(make_tenfold_rows))
            )
            for unit, field in ("s", "wall_seconds"), ("GB", "peak_gigabytes"):
                before, after = getattr(small, field), getattr(large, field)
                description = f"ten times the size: {after:.3g} {unit} against {before:.3g} (limit 11x)"
                checker.check(description, after / before <= 11)
    checker.exit()


if __name__ == "__main__":
    main()
