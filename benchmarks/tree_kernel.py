"""Time `zsvqa profile --measures syntax` on all 50 million pairs of 10,000 trees, against the recursive kernel.

Pass a file of 10,000 bracketed trees; by default they are sampled from a small grammar. The command compares every
pair twice, with words and with tags as leaves. The baseline is extrapolated from a few thousand pairs to one pass.
"""

import random
import sys
import tempfile
from itertools import combinations
from pathlib import Path

from harness import ROOT, ZSVQA, TargetChecker, run_process, time_call

from zsvqa_hf.profiling.trees import read_trees

sys.path.append(str(ROOT / "tests" / "profiling"))
from reference_kernel import compute_reference_kernel

TREE_COUNT = 10_000
PAIR_COUNT = TREE_COUNT * (TREE_COUNT - 1) // 2
# With so few productions, far more nodes match than in real text, which is the worst case.
GRAMMAR = {
    "ROOT": ["S"],
    "S": ["NP VP ."],
    "NP": ["DT NN", "DT NN", "DT JJ NN", "NNS", "NP PP"],
    "VP": ["VBZ NP", "VBZ PP", "VBZ NP PP"],
    "PP": ["IN NP"],
}
WORD_COUNTS = {"DT": 4, "IN": 15, ".": 1}  # any other tag has 3,000


def generate_tree(label: str, rng: random.Random) -> str:
    if label not in GRAMMAR:
        return f"({label} w{int(WORD_COUNTS.get(label, 3000) ** rng.random())})"
    children = [generate_tree(child, rng) for child in rng.choice(GRAMMAR[label]).split()]
    return f"({label} {' '.join(children)})"


with tempfile.TemporaryDirectory() as scratch:
    rng = random.Random(0)
    text = (
        Path(sys.argv[1]).read_text()
        if sys.argv[1:]
        else "\n".join(generate_tree("ROOT", rng) for _ in range(TREE_COUNT))
    )
    trees = list(read_trees(text, "the trees"))
    if len(trees) < TREE_COUNT:
        sys.exit(f"Pass {TREE_COUNT:,} trees, not {len(trees):,}.")
    (path := Path(scratch, "sample.trees")).write_text(text)
    usage = run_process(*ZSVQA, "profile", path, "--measures", "syntax", repeats=2)

sampled_pairs = list(combinations(trees[:100], 2))
baseline_seconds = (
    time_call(lambda: [compute_reference_kernel(*pair) for pair in sampled_pairs], repeats=1)
    * PAIR_COUNT
    / len(sampled_pairs)
)

checker = TargetChecker()
checker.check(f"{PAIR_COUNT:,} pairs, twice: {usage.wall_seconds:.1f} s (target 30 s)", usage.wall_seconds <= 30)
checker.check(f"peak memory: {usage.peak_gigabytes:.2f} GB (target 1 GB)", usage.peak_gigabytes <= 1)
checker.check_speedup(
    "against the recursive kernel", optimized=usage.wall_seconds, baseline=baseline_seconds, target=100
)
checker.exit()
