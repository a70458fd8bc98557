"""One epoch of `zsvqa train --model bow`, as a whole process: at TDIUC's size, and with a large vocabulary.

The baseline is the same command with a dense gradient, so that Adam visits every word's row in every step.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from corpus import generate_vocabulary
from harness import ZSVQA, TargetChecker, get_synthetic_corpus, run_process

WORDS, ANSWERS, ROWS = 22_000, 3_000, 150_000
DENSE = """
import sys, torch, zsvqa_hf.cli, zsvqa_hf.models.linear as linear
linear.LinearVqa._sum_rows = lambda self, *args: torch.nn.functional.embedding_bag(*args, mode="sum", padding_idx=0)
zsvqa_hf.cli.main(sys.argv[1:])
"""


def write_large_vocabulary(path: Path) -> Path:
    rng = np.random.default_rng(0)
    words = np.array(generate_vocabulary(rng, WORDS))
    questions, answers = words[(WORDS ** rng.random((ROWS, 8))).astype(int)], words[rng.integers(ANSWERS, size=ROWS)]
    questions[:, 0] = words[rng.integers(WORDS, size=ROWS)]
    lines = (f"{row},{row // 5},{' '.join(questions[row])}?,{answers[row]}" for row in range(ROWS))
    path.write_text("\n".join(["question_id,image_id,question,answer", *lines]))
    return path


with tempfile.TemporaryDirectory() as scratch:
    checker, directory = TargetChecker(), Path(scratch)
    for name, source in ("tdiuc", get_synthetic_corpus()), ("large", write_large_vocabulary(directory / "large.csv")):
        run_process(*ZSVQA, "prepare", source, directory / name)
        command = ["train", "--data", directory / name, "--config", "standard", "--model", "bow", "--epochs", 1]
        sparse = run_process(*ZSVQA, *command, "--output", directory / f"{name}-run")
        dense = run_process(sys.executable, "-c", DENSE, *command, "--output", directory / f"{name}-dense")
        checker.check_speedup(f"{name}, CPU time", optimized=sparse.cpu_seconds, baseline=dense.cpu_seconds, target=2)
    size = sum(path.stat().st_size for path in (directory / "large-run").iterdir()) / 1e9
    checker.check(
        f"{WORDS:,} words, {ANSWERS:,} answers: {sparse.peak_gigabytes:.2f} GB of memory", sparse.peak_gigabytes < 2.05
    )
    checker.check(f"{WORDS:,} words, {ANSWERS:,} answers: a run directory of {size:.2f} GB", size < 0.65)
    checker.exit()
