"""Measure the peak memory of `prepare` on Parquet that repeats each image per question, like VQAv2 on the Hub."""

import argparse
import io
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path

from harness import ZSVQA, TargetChecker, run_process

QUESTIONS_PER_IMAGE = 5
ROWS_PER_GROUP = 100  # as `datasets` writes images
SHARD_BYTES = 5 * 10**8
LIMIT_GB = 2


def write_shards(directory: Path, gigabytes: float, rows_per_group: int) -> None:
    import corpus
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8))

    @lru_cache(1)
    def encode_image(image_id: int) -> bytes:
        """Overlay random colors on the noise, so that `prepare` does not group the images as near-duplicates."""
        colors = Image.fromarray(np.random.default_rng(image_id).integers(0, 256, (3, 4, 3), np.uint8))
        Image.blend(noise, colors.resize(noise.size), 0.25).save(buffer := io.BytesIO(), "JPEG", quality=80)
        return buffer.getvalue()

    image_bytes = len(encode_image(0))
    row_count, rows_per_shard = int(gigabytes * 1e9 / image_bytes), SHARD_BYTES // image_bytes
    rows = corpus.generate(0.1, 0)
    directory.mkdir(parents=True)
    for shard, start in enumerate(range(0, row_count, rows_per_shard)):
        question_ids = np.arange(start, min(start + rows_per_shard, row_count))
        row_indices = (question_ids * 7919 % len(rows.question)).tolist()  # a prime stride covers all types
        image_ids = (question_ids // QUESTIONS_PER_IMAGE).tolist()
        table = {
            "question_id": question_ids,
            "image_id": image_ids,
            "question": [rows.question[row] for row in row_indices],
            "answers": [[{"answer": rows.answer[row]}] * 10 for row in row_indices],
            "image": [{"bytes": encode_image(image_id), "path": f"{image_id}.jpg"} for image_id in image_ids],
        }
        path = directory / f"train-{shard:05d}.parquet"
        pq.write_table(pa.table(table), path, row_group_size=rows_per_group, use_dictionary=False, compression="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="of Parquet; the disk needs 1.4 times as much")
    parser.add_argument("--rows-per-group", type=int, default=ROWS_PER_GROUP)
    args = parser.parse_args()
    checker = TargetChecker()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        with ProcessPoolExecutor(1) as pool:  # later child processes would inherit the peak memory
            pool.submit(write_shards, source / "data", args.gigabytes, args.rows_per_group).result()
        source_gigabytes = sum(path.stat().st_size for path in source.glob("data/*")) / 1e9
        os.environ["ZSVQA_CACHE"] = str(Path(scratch, "cache"))
        usage = run_process(*ZSVQA, "prepare", source, Path(scratch, "prepared"))
    description = f"{usage.peak_gigabytes:.2f} GB at peak (limit {LIMIT_GB}), {usage.wall_seconds:.0f} s"
    checker.check(f"prepare, {source_gigabytes:.1f} GB of Parquet: {description}", usage.peak_gigabytes < LIMIT_GB)
    checker.exit()


if __name__ == "__main__":
    main()
