"""`zsvqa run` on the word folds, in two one-thread CPU processes against one. It needs two idle cores.

The timings are of whole commands on prepared data, so they include the start-up and the report.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import ZSVQA, TargetChecker, get_synthetic_corpus, run_process

LAUNCH = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "zsvqa_hf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="default: a synthetic corpus of a tenth of TDIUC's size")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each seed adds six runs")
    arguments = parser.parse_args()
    source, run_count = arguments.source or get_synthetic_corpus(0.1), 6 * len(arguments.seeds)
    os.environ |= {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch:
        single, parallel = Path(scratch, "single"), Path(scratch, "parallel")
        run_process(*ZSVQA, "prepare", source, single / "data", "--folds", 6)
        shutil.copytree(single, parallel)
        options = "--models", "bow", "--configs", "word_fold", "--seeds", *arguments.seeds
        baseline = run_process(*ZSVQA, "run", source, single, *options).wall_seconds
        optimized = run_process(*LAUNCH, "run", source, parallel, *options).wall_seconds
        checker = TargetChecker()
        checker.check_speedup(f"{run_count} runs in two processes", optimized=optimized, baseline=baseline, target=1.7)
        predictions = [
            [path.read_bytes() for path in sorted(root.rglob("predictions.json"))] for root in (single, parallel)
        ]
        checker.check("the same predictions", len(predictions[0]) == run_count and predictions[0] == predictions[1])
    checker.exit()


if __name__ == "__main__":
    main()
