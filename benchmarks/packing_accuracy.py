"""Whether fine-tuning keeps its accuracy when a step's questions share images, compared with a uniform shuffle.

Training uses only the images with five or more questions, where grouping changes the batches most. Both variants are
scored on the whole `standard` validation split. Images are reduced to 256 pixels, so that a CPU finishes in an hour.
"""

import argparse
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import zsvqa_hf
from zsvqa_hf.models import vlm
from zsvqa_hf.scoring.display import format_comparison

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR_OPTIONS = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
MIN_QUESTIONS_PER_IMAGE = 5


def prepare_subset(prepared: zsvqa_hf.Prepared, directory: Path) -> Path:
    columns = ["question_id", "image_id", "question", "answer", "question_type"]
    train, validation = (prepared.read("standard", split, columns).to_pandas() for split in ("train", "validation"))
    train = train[train.groupby("image_id")["image_id"].transform("size") >= MIN_QUESTIONS_PER_IMAGE]
    rows = pd.concat([train.assign(split="train"), validation.assign(split="validation")])
    return zsvqa_hf.prepare(rows.assign(image=rows["image_id"].map(prepared.image_paths())), directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared dataset with images")
    parser.add_argument("output", type=Path, help="the directory of the runs, which a second call resumes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments = parser.parse_args()
    data = prepare_subset(zsvqa_hf.Prepared.open(arguments.data), arguments.output / "data")
    runs: dict[int, list[Path]] = {1: [], vlm.MAX_QUESTIONS_PER_IMAGE: []}
    for seed in arguments.seeds:
        for group_size, directories in runs.items():
            directories.append(arguments.output / f"groups-of-{group_size}-seed{seed}")
            with patch.object(vlm, "MAX_QUESTIONS_PER_IMAGE", group_size):
                zsvqa_hf.train(data, "standard", MODEL, directories[-1], seed=seed, processor_options=PROCESSOR_OPTIONS)
    names = ([directory.name for directory in directories] for directories in runs.values())
    print(format_comparison(zsvqa_hf.compare(*runs.values(), data=data), *names))


if __name__ == "__main__":
    main()
