"""Near-duplicate detection: false matches among distinct images, and recall on re-encoded and resized copies.

python benchmarks/near_duplicates.py [PHOTO_DIRECTORY]
"""

import argparse
import os
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import TargetChecker
from PIL import Image, ImageDraw, ImageFont

from zsvqa_hf.dataset.near_duplicates import group_near_duplicates
from zsvqa_hf.io.digests import hash_file
from zsvqa_hf.sources.demo import write_demo

WORDS = "the of revenue total annual report company market growth sales cost product quarter year net income".split()
FONT = ImageFont.load_default(14)
COPY_COUNT = 20  # per variant

# The scale factor, format and encoder options of each copy.
VARIANTS = {
    "JPEG 90": (1, "JPEG", {"quality": 90}),
    "JPEG 50": (1, "JPEG", {"quality": 50}),
    "WebP": (1, "WEBP", {"method": 0}),
    "30%": (0.3, "JPEG", {}),
    "50%": (0.5, "PNG", {}),
    "75%": (0.75, "JPEG", {}),
    "150%": (1.5, "JPEG", {}),
}


def draw_chart(rng: random.Random) -> Image.Image:
    canvas = ImageDraw.Draw(image := Image.new("RGB", (500, 375), "white"))
    canvas.line((50, 20, 50, 335, 480, 335), "black", 2)
    canvas.text((150, 2), " ".join(rng.choices(WORDS, k=3)), "black", FONT)
    for left in range(75, 475, 100):
        canvas.rectangle((left, 335 - 30 * rng.randint(1, 10), left + 70, 334), "steelblue")
        canvas.text((left + 5, 342), rng.choice(WORDS), "black", FONT)
    return image


def draw_page(lines: list[str]) -> Image.Image:
    canvas = ImageDraw.Draw(image := Image.new("RGB", (620, 877), "white"))
    canvas.rectangle((40, 30, 580, 70), "navy")
    for index, line in enumerate(lines):
        canvas.text((50, 100 + 36 * index), line, "black", FONT)
    return image


def write_images(directory: Path, count: int, draw: Callable[[random.Random], Image.Image]) -> Path:
    directory.mkdir()
    rng = random.Random(0)
    for index in range(count):
        draw(rng).save(directory / f"{index}.png", compress_level=1)
    return directory


def index_files(paths: list[Path]) -> dict[str, str]:
    return {(hash_file(path) or b"").hex(): str(path) for path in paths}


def check_images(checker: TargetChecker, name: str, directory: Path, scratch: Path, min_recall: float) -> None:
    """Group the distinct files in `directory` alone, and then together with each variant's copies."""
    files = index_files(sorted(path for path in directory.rglob("*") if path.suffix in (".jpg", ".png")))
    false_matches = len(files) - len(np.unique(group_near_duplicates(files)))
    checker.check(f"{name}: {false_matches} false matches among {len(files):,}", false_matches <= len(files) / 100)
    recalls = {}
    for variant, (scale, image_format, options) in VARIANTS.items():
        copies = [scratch / f"copy-{index}" for index in range(COPY_COUNT)]
        for path, copy in zip(files.values(), copies, strict=False):
            image = Image.open(path).convert("RGB")
            image.resize((round(scale * image.width), round(scale * image.height))).save(copy, image_format, **options)
        labels = group_near_duplicates(files | index_files(copies))
        recalls[variant] = np.mean(labels[:COPY_COUNT] == labels[-COPY_COUNT:])
    description = ", ".join(f"{variant} {recall:.2f}" for variant, recall in recalls.items())
    checker.check(f"{name}: recall {description}", np.mean(list(recalls.values())) >= min_recall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?")
    args, checker = parser.parse_args(), TargetChecker()
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch = Path(temporary_directory)
        os.environ["ZSVQA_CACHE"] = str(scratch / "cache")
        write_demo(scratch / "drawings", images=600)
        write_images(scratch / "charts", 600, draw_chart)
        write_images(
            scratch / "documents", 150, lambda rng: draw_page([" ".join(rng.choices(WORDS, k=11)) for _ in range(20)])
        )
        write_images(scratch / "forms", 150, lambda rng: draw_page([f"{w}: {rng.randrange(10**5)}" for w in WORDS[:4]]))
        if args.photos:
            check_images(checker, "photographs", args.photos, scratch, 0.99)
        # Forms differ by less than compression noise, so their recall is reported without a target.
        for name, min_recall in ("drawings", 0.9), ("charts", 0.9), ("documents", 0.9), ("forms", 0):
            check_images(checker, name, scratch / name, scratch, min_recall)
    checker.exit()


if __name__ == "__main__":
    main()
