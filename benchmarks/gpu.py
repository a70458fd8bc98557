"""Run the GPU tests and the training and feature benchmarks, and print a Markdown table for the docs.

It needs torch, timm, transformers, peft, accelerate, pytest and this package's small dependencies, and no spaCy,
`datasets` or download. Without a GPU, it runs on the CPU.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec

from harness import ROOT

sys.path.insert(0, str(ROOT))  # the package need not be installed

TESTS = ["tests/training/test_every_model.py", "tests/models/test_models.py", "tests/encoders/test_features.py"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a smoke test, which does not check the targets")
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"

    import features
    import torch
    import training
    import vlm

    failed = False
    if not options.skip_tests:
        workers = ["-n", "6"] if find_spec("xdist") and (os.cpu_count() or 1) >= 12 else []
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not downloads", *workers, *TESTS]
        failed = bool(subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}).returncode)

    scale = 0.004 if options.small else 1
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"\n{name}, {os.cpu_count()} cores, torch {torch.__version__}\n")
    print("| workload | zsvqa-hf | baseline | ratio |\n| --- | ---: | ---: | ---: |")
    for benchmark in training, features, vlm:
        for workload, optimized, baseline, target in benchmark.measure_throughputs(scale):
            missed = not options.small and optimized / baseline < target
            note = f", below the target of {target:g}×" if missed else ""
            print(
                f"| {workload} | {optimized:,.0f} | {baseline:,.0f} | {optimized / baseline:.1f}×{note} |", flush=True
            )
            failed |= missed
    sys.exit(failed)


if __name__ == "__main__":
    main()
