"""Writes an export's lmms-eval tasks and `evaluate` module. They use relative paths, and do not need zsvqa-hf."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import yaml

from zsvqa_hf import METRIC_PATH
from zsvqa_hf.dataset import lmms_utils
from zsvqa_hf.metrics import LABELS
from zsvqa_hf.text.matching import ABSURD_ANSWER

_TASK_DIRECTORY_NAME = "lmms-eval"

_ABSURD_PROMPT = 'If the question is about something that is not in the picture, answer "does not apply".\n'
_SHORT_ANSWER_PROMPT = "\nAnswer the question using a single word or phrase."  # as in lmms-eval's own VQA tasks


class _Function(str):
    """The name of a function in the tasks' utils.py."""


class _TaskDumper(yaml.SafeDumper):
    pass


_TaskDumper.add_representer(_Function, lambda dumper, name: dumper.represent_scalar("!function", f"utils.{name}"))


def write_lmms_tasks(directory: Path, splits: Mapping[str, Collection[str]]) -> None:
    """Add lmms-eval/ and metrics/mean_per_type/ to an export whose rows have been written.

    The task `zsvqa_CONFIG` evaluates the reported split. A config with a test split also gets
    `zsvqa_CONFIG_validation`.

    Args:
        directory: The export's root directory.
        splits: The split names of each config.
    """
    (metric_directory := directory / "metrics" / "mean_per_type").mkdir(parents=True)
    for path in [*Path(METRIC_PATH).glob("*.py"), Path(METRIC_PATH, "README.md")]:
        shutil.copyfile(path, metric_directory / path.name)
    (task_directory := directory / _TASK_DIRECTORY_NAME).mkdir()
    shutil.copyfile(lmms_utils.__file__, task_directory / "utils.py")
    for config, split_names in splits.items():
        evaluation_splits = [split for split in ("test", "validation") if split in split_names]
        for split in evaluation_splits:
            name = f"zsvqa_{config}" if split == evaluation_splits[0] else f"zsvqa_{config}_{split}"
            task = _build_task(name, directory, config, split)
            (task_directory / f"{name}.yaml").write_text(yaml.dump(task, Dumper=_TaskDumper, sort_keys=False), "ascii")


def _build_task(name: str, directory: Path, config: str, split: str) -> dict[str, Any]:
    rows = pq.read_table(directory / config / f"{split}.parquet", columns=["question_type", "answer"])
    types, answers = (sorted(column.unique().to_pylist()) for column in rows.columns)
    aggregations: dict[str, str] = {metric: _Function(f"aggregate_{metric}") for metric in LABELS}
    aggregations |= dict.fromkeys(map(lmms_utils.format_type_metric, types), "mean")
    pre_prompt = _ABSURD_PROMPT if ABSURD_ANSWER in answers else ""
    return {
        "task": name,
        "dataset_path": "parquet",
        "dataset_kwargs": {"data_files": {split: f"../{config}/{split}.parquet"}},
        "test_split": split,
        "output_type": "generate_until",
        **{function: _Function(function) for function in ("doc_to_visual", "doc_to_text", "process_results")},
        "doc_to_target": "answer",
        "generation_kwargs": {"max_new_tokens": 16, "temperature": 0, "do_sample": False},
        "lmms_eval_specific_kwargs": {"default": {"pre_prompt": pre_prompt, "post_prompt": _SHORT_ANSWER_PROMPT}},
        "metric_list": [
            {"metric": metric, "aggregation": aggregation, "higher_is_better": True}
            for metric, aggregation in aggregations.items()
        ],
        "metadata": {"version": 1},
    }
