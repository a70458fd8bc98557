"""The functions of zsvqa-hf's lmms-eval tasks. An export contains a copy, which runs without zsvqa-hf.

The metrics are in percent, and equal those of `zsvqa score` under its default matching.
"""

import json
import sys
from functools import cache, lru_cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Row = dict[str, Any]

_EXPORT_DIRECTORY = Path(__file__).absolute().parent.parent
_IMAGE_DIRECTORY = _EXPORT_DIRECTORY / "images"


@cache
def _import_metrics() -> ModuleType:
    """Import the export's metrics module. lmms-eval loads this file by path, so a relative import cannot reach it."""
    package = ModuleType(f"_zsvqa_export_{abs(hash(_EXPORT_DIRECTORY))}")
    package.__path__ = [str(_EXPORT_DIRECTORY / "metrics" / "mean_per_type")]
    sys.modules.setdefault(package.__name__, package)
    return import_module(f"{package.__name__}.metrics")


def doc_to_visual(doc: Row) -> list[Any]:
    import datasets

    path, group, row = _index_images()[doc["image_id"]]
    return [datasets.Image(mode="RGB").decode_example(_read_row_group(path, group)[row].as_py())]


@cache
def _index_images() -> dict[Any, tuple[Path, int, int]]:
    """Map each image id to its file, row group and row. An export stores each image once."""
    locations: dict[Any, tuple[Path, int, int]] = {}
    for path in _IMAGE_DIRECTORY.glob("[!.]*.parquet"):
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                ids = file.read_row_group(group, ["image_id"])["image_id"].to_pylist()
                locations |= {image_id: (path, group, row) for row, image_id in enumerate(ids)}
    if not locations:
        raise FileNotFoundError(
            f"{_IMAGE_DIRECTORY} contains no images. Download it too, or export again with the images."
        )
    return locations


@lru_cache(16)
def _read_row_group(path: Path, group: int) -> pa.ChunkedArray:
    with pq.ParquetFile(path) as file:
        return file.read_row_group(group, ["image"])["image"]


def doc_to_text(doc: Row, lmms_eval_specific_kwargs: dict[str, str]) -> str:
    prefix, suffix = (lmms_eval_specific_kwargs.get(part, "") for part in ("pre_prompt", "post_prompt"))
    return prefix + doc["question"] + suffix


def process_results(doc: Row, results: list[str]) -> Row:
    """Return each metric's input for one prediction. The sample log omits `doc`, so the question id is included."""
    metrics = _import_metrics()
    references = metrics.encode_references([doc.get("answers") or [doc["answer"]]], [doc["question_type"]])
    predictions = metrics.encode_predictions(results[:1], references.answers, 1)
    spec = metrics.ScoringSpec.resolve(None, _read_reference_type() or ("votes" if "answers" in doc else "single"))
    scores, classes, class_names = metrics.score_examples(predictions, references, spec)
    score = 100 * float(scores[0])
    cell = [doc["question_type"], class_names[classes[0] - 1], score]
    return {
        "accuracy": {"question_id": doc["question_id"], "score": score},
        **{name: cell for name in metrics.LABELS if name != "accuracy"},
        format_type_metric(doc["question_type"]): score,
    }


@cache
def _read_reference_type() -> str | None:
    """Return the reference type that the export's manifest records for the whole dataset."""
    return json.loads((_EXPORT_DIRECTORY / "split_manifest.json").read_bytes()).get("reference_type")


def format_type_metric(question_type: str) -> str:
    """Return the name of a type's accuracy. Commas are escaped, because lmms-eval truncates a name at a comma."""
    return f"accuracy[{question_type.replace('%', '%25').replace(',', '%2C')}]"


def aggregate_accuracy(items: list[Row]) -> float:
    return sum(item["score"] for item in items) / len(items)


def _aggregate_mean(metric: str, cells: list[list[Any]]) -> float:
    rows = ((question_type, answer, score / 100) for question_type, answer, score in cells)
    examples = _import_metrics().ExampleScores.from_rows(rows)
    return examples.name_metrics(examples.metrics)[metric]


# A task refers to each aggregation as an attribute of this module.
aggregate_arithmetic_mpt = partial(_aggregate_mean, "arithmetic_mpt")
aggregate_geometric_mpt = partial(_aggregate_mean, "geometric_mpt")
aggregate_harmonic_mpt = partial(_aggregate_mean, "harmonic_mpt")
aggregate_normalized_arithmetic_mpt = partial(_aggregate_mean, "normalized_arithmetic_mpt")
aggregate_normalized_geometric_mpt = partial(_aggregate_mean, "normalized_geometric_mpt")
aggregate_normalized_harmonic_mpt = partial(_aggregate_mean, "normalized_harmonic_mpt")
