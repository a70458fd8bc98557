"""Time each command as a process, at TDIUC's size and at a tenth of it, and check that it scales at most linearly.

The images and the encoder are tiny, so the times exclude most decoding and encoding, which features.py measures.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
from corpus import IMAGE_COUNTS
from harness import ROOT, ZSVQA, ResourceUsage, TargetChecker, get_synthetic_corpus, run_process
from PIL import Image

sys.path.append(str(ROOT / "tests"))


def write_images_and_encoder(image_count: int) -> None:
    """Write `image_count` distinct images of random colors, and an encoder with random weights."""
    from support.reference_models import save_random_encoder

    rng = np.random.default_rng(0)
    Path("images").mkdir()
    for image_id in range(1, image_count + 1):
        colors = Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8))
        colors.resize((64, 48)).save(f"images/{image_id:012d}.jpg")
    save_random_encoder(Path("encoder"), "test_resnet", size=32)


def iter_commands(source: Path) -> Iterator[tuple[str, list[object]]]:
    """Yield each workload's name and command, in dependency order."""

    def build_command(arguments: str, *verbatim_arguments: object) -> list[object]:
        return [*ZSVQA, *arguments.split(), *verbatim_arguments]

    prepare = build_command("prepare --images images", source, "out/data")
    run = build_command("run --images images --models bow --epochs 1", source, "out")
    standard, folds = "out/runs/standard/bow", " ".join(f"out/runs/word_fold_{index}/bow" for index in range(6))
    train = "train --data out/data --config standard --model bow_resnet --image-encoder encoder --epochs 1 --output"
    yield "prepare, with images", prepare
    yield "prepare again", prepare
    yield "audit", build_command("audit out/data")
    yield "export", build_command("export out/data export")
    yield "load", [sys.executable, "-c", "import zsvqa_hf; zsvqa_hf.load('out/data', 'zero_shot')"]
    yield "run: one epoch of bow on eight configs", run
    yield "run again", run
    yield "train: the features, and one epoch of bow_resnet", build_command(train, "trained")
    yield "predict", build_command("predict trained --data out/data --output answers.json")
    yield "ask", build_command("ask trained images/000000000001.jpg", "What color is the bus?")
    yield "score", build_command("score --data out/data --pred_ann answers.json")
    yield "compare", build_command(f"compare trained {standard} --data out/data")
    yield "effect", build_command(f"effect --data out/data --runs {folds}")
    yield "report: eight runs", build_command(f"report out/data trained {standard} {folds}")
    yield "profile: words", build_command("profile out/data --measures words")


def measure_commands(scale: float) -> dict[str, ResourceUsage]:
    source = get_synthetic_corpus(scale)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ |= {"ZSVQA_CACHE": f"{scratch}/cache", "HF_DATASETS_CACHE": f"{scratch}/datasets"}
        with ProcessPoolExecutor(1) as pool:  # later child processes would inherit the peak memory
            pool.submit(write_images_and_encoder, round(sum(IMAGE_COUNTS.values()) * scale)).result()
        return {workload: run_process(*command) for workload, command in iter_commands(source)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="the larger size, as a multiple of TDIUC's")
    scale, checker = parser.parse_args().scale, TargetChecker()
    small, large = measure_commands(scale / 10), measure_commands(scale)
    for workload, usage in large.items():
        small_seconds, large_seconds = small[workload].wall_seconds, usage.wall_seconds
        description = f"{small_seconds:.1f} s; at 10x the size, {large_seconds:.1f} s and {usage.peak_gigabytes:.1f} GB"
        checker.check(f"{workload}: {description} (limit 11x)", large_seconds <= 11 * small_seconds)
    checker.exit()


if __name__ == "__main__":
    main()
