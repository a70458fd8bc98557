"""Time each phase of `zsvqa run` on a GPU, at TDIUC's size, from 640 by 480 JPEGs and an empty cache to the report.

The paper's four models train for their default epochs. The questions are synthetic and the encoders' weights random.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial, wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from corpus import IMAGE_COUNTS
from harness import ROOT, TargetChecker, get_synthetic_corpus
from PIL import Image, ImageChops

sys.path[:0] = str(ROOT), str(ROOT / "tests")  # the package need not be installed

STEPS, START_UP, EVALUATION, WRITING = "training steps", "start-up of each run", "evaluation", "checkpoints and results"
PHASES = {  # a function's time excludes that of the others that it calls
    "zsvqa_hf.experiment:_prepare_data": "preparing the data",
    "zsvqa_hf.experiment.execution:_encode_images": "image features",
    "zsvqa_hf.experiment.execution:_train_run": START_UP,
    "zsvqa_hf.training.cuda_graphs:GraphedStep._capture": START_UP,
    "zsvqa_hf.training.loop:Trainer.train": STEPS,
    "zsvqa_hf.training.loop:predict_distributed": EVALUATION,
    "zsvqa_hf.training.loop:Trainer._score_epoch": EVALUATION,
    "zsvqa_hf.training.loop:Trainer._save_checkpoint": WRITING,
    "zsvqa_hf.training.loop:Trainer._finish_run": WRITING,
    "zsvqa_hf.experiment:write_report": "the report",
}
ENCODERS = {"lstm_vgg": "vgg19", "bow_resnet": "resnet18", "bow": None, "img": "resnet18"}
MAX_OVERHEAD = 0.25


class PhaseTimer:
    """Accumulates the wall time of the functions that it instruments, by phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._stack, self._switched_at = ["imports and planning"], time.perf_counter()

    def instrument_function(self, reference: str, phase: str) -> None:
        """Replace the function at `reference`, which is MODULE:NAME or MODULE:CLASS.NAME."""
        owner, _, name = reference.replace(":", ".").rpartition(".")
        function: Callable[..., Any] = resolve_name(reference)

        @wraps(function)
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            self.record_elapsed_time()
            self._stack.append(phase)
            try:
                return function(*args, **kwargs)
            finally:
                self.record_elapsed_time()
                self._stack.pop()

        setattr(resolve_name(owner), name, call_timed)

    def record_elapsed_time(self) -> None:
        previous, self._switched_at = self._switched_at, time.perf_counter()
        self.seconds[self._stack[-1]] += self._switched_at - previous


def write_jpegs(directory: Path, image_ids: np.ndarray) -> None:
    """Write noisy color gradients of about COCO's file size. No two are near-duplicates."""
    rng = np.random.default_rng(image_ids[:1])
    noise = Image.fromarray(rng.integers(24, size=(480, 640), dtype=np.uint8)).convert("RGB")
    for image_id in image_ids:
        colors = Image.fromarray(rng.integers(232, size=(6, 8, 3), dtype=np.uint8))
        image = ImageChops.add(colors.resize((640, 480), Image.Resampling.BILINEAR), noise)
        image.save(directory / f"{image_id:012d}.jpg", quality=92)


def write_encoder(directory: Path, is_small: bool, name: str) -> None:
    from support.reference_models import save_random_encoder

    save_random_encoder(directory / name, "test_resnet" if is_small else name)


def write_inputs(directory: Path, scale: float) -> None:
    (directory / "images").mkdir()
    image_ids = np.arange(1, round(sum(IMAGE_COUNTS.values()) * scale) + 1)
    with ProcessPoolExecutor() as pool:  # this process imports torch only once it is timed
        encoders = pool.map(partial(write_encoder, directory, scale < 1), set(filter(None, ENCODERS.values())))
        list(pool.map(partial(write_jpegs, directory / "images"), np.array_split(image_ids, 64)))
        list(encoders)


def measure_phases(directory: Path, source: Path, configs: list[str], epochs: int | None) -> dict[str, float]:
    timer = PhaseTimer()
    for reference, phase in PHASES.items():
        timer.instrument_function(reference, phase)
    from zsvqa_hf import ModelSpec, run

    models = [ModelSpec(model, image_encoder=name and directory / name) for model, name in ENCODERS.items()]
    run(source, directory / "output", images=directory / "images", models=models, configs=configs, epochs=epochs)
    timer.record_elapsed_time()
    return timer.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=["standard", "zero_shot"])
    parser.add_argument("--small", action="store_true", help="a smoke test, which does not check the target")
    options = parser.parse_args()
    scale, epochs = (0.001, 1) if options.small else (1, None)
    source = get_synthetic_corpus(scale)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"ZSVQA_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        write_inputs(Path(scratch), scale)
        seconds = measure_phases(Path(scratch), source, options.configs, epochs)
    total = sum(seconds.values())
    print("| phase | seconds | share |\n| --- | ---: | ---: |")
    for phase, duration in (*seconds.items(), ("total", total)):
        print(f"| {phase} | {duration:.1f} | {duration / total:.0%} |")
    if not options.small:
        overhead = sum(seconds[phase] for phase in (START_UP, EVALUATION, WRITING))
        share, checker = overhead / (overhead + seconds[STEPS]), TargetChecker()
        description = f"{share:.0%} of the runs' time is outside the training steps (limit {MAX_OVERHEAD:.0%})"
        checker.check(description, share < MAX_OVERHEAD)
        checker.exit()


if __name__ == "__main__":
    main()
