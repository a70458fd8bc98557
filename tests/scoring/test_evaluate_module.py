"""The metric as `evaluate` loads it."""

import os
import subprocess
import sys
from pathlib import Path

import evaluate
import numpy as np
import pytest
import torch
from support import get_shared_path

import zsvqa_hf
from zsvqa_hf.metrics import LABELS
from zsvqa_hf.report import paper

TEXT = {
    "predictions": ["Red.", "red", "2", "three"],
    "references": ["red", "blue", "two", "two"],
    "question_types": ["color", "color", "counting", "counting"],
}
MULTIPLE_REFERENCES = {**TEXT, "references": [["red"] * 10, "blue", ["two", "2", "one"], ["two"] * 4]}
IDS = {"predictions": [0, 0, 2, 3], "references": [0, 1, 2, 2], "question_types": [0, 0, 1, 1]}


@pytest.fixture
def metric(tmp_path):
    return evaluate.load(zsvqa_hf.METRIC_PATH, cache_dir=str(tmp_path))


def slice_columns(columns, rows):
    return {name: column[rows] for name, column in columns.items()}


@pytest.mark.parametrize("column", range(8), ids=["-".join(names) for names in paper.TABLE_4_COLUMNS])
@pytest.mark.slow
def test_table_4_per_type_rows_reproduce_its_means(metric, column):
    published = {name: row[column] for name, row in paper.TABLE_4.items()}
    types = [name for name in published if name not in LABELS]
    is_correct = np.concatenate([np.arange(10_000) < round(100 * published[name]) for name in types])
    result = metric.compute(
        predictions=np.where(is_correct, "yes", "no").tolist(),
        references=["yes"] * len(is_correct),
        question_types=np.repeat(types, 10_000).tolist(),
    )
    assert len(types) == 12
    assert {name: round(figures["accuracy"], 2) for name, figures in result["per_type"].items()} == {
        name: published[name] for name in types
    }
    for key in ("arithmetic_mpt", "geometric_mpt", "harmonic_mpt"):
        assert result[key] == pytest.approx(published[key], abs=0.01)  # the rows were rounded too


def test_published_tables_match_source_text():
    text = get_shared_path("papers/zero_shot_vqa.txt").read_text("utf-8")
    for row in paper.TABLE_4.values():
        assert "\t" + "\t".join(f"{figure:.2f}" for figure in row) + "\n" in text
    for row in paper.TABLE_2.values():
        assert "\t" + "\t".join(map(str, row)) + "\n" in text
    for column in zip(*paper.TABLE_3_SHARES.values(), strict=True):
        assert " ".join(f"{share:.2f}%" for share in column) in text


@pytest.mark.parametrize(
    "columns", [TEXT, IDS, MULTIPLE_REFERENCES, {**TEXT, "image_ids": [7, 8, 8, 9]}, {**IDS, "image_ids": list("abbc")}]
)
def test_compute_add_batch_and_add_match_score(metric, columns):
    expected = zsvqa_hf.score(**columns)
    assert expected["accuracy"] == 50
    assert metric.compute(**columns) == expected

    metric.add_batch(**slice_columns(columns, slice(1)))
    metric.add_batch(**slice_columns(columns, slice(0)))
    metric.add_batch(**slice_columns(columns, slice(1, 3)))
    assert metric.compute(**slice_columns(columns, slice(3, 4))) == expected

    for row in range(4):
        metric.add(**{name.removesuffix("s"): value for name, value in slice_columns(columns, row).items()})
    assert metric.compute() == expected


def test_metric_accepts_tensors_and_options(metric):
    metric.add_batch(**{name: torch.tensor(column) for name, column in IDS.items()})
    assert metric.compute()["per_type"][1] == {"accuracy": 50, "normalized_accuracy": 50, "count": 2}
    metric.add_batch(**TEXT)
    assert metric.compute(matching="exact")["accuracy"] == 0


@pytest.mark.parametrize("columns", [TEXT, {**TEXT, "image_ids": [7, 8, 8, 9]}])
def test_metric_works_in_evaluate_combine(tmp_path, columns):
    config_name = "with_image_ids" if "image_ids" in columns else None
    metric = evaluate.load(zsvqa_hf.METRIC_PATH, config_name, cache_dir=str(tmp_path))
    assert evaluate.combine([evaluate.load(zsvqa_hf.METRIC_PATH)]).compute(**columns) == zsvqa_hf.score(**columns)
    combined, expected = evaluate.combine([metric]), zsvqa_hf.score(**columns)
    assert combined.compute(**columns) == expected
    combined.add_batch(**slice_columns(columns, slice(3)))
    last = slice_columns(columns, 3)
    combined.add(last.pop("predictions"), last.pop("references"), **last)
    assert combined.compute() == expected


def test_load_accepts_options(tmp_path):
    metric = evaluate.load(zsvqa_hf.METRIC_PATH, cache_dir=str(tmp_path), matching="lenient")
    columns = {"predictions": ["It is red."], "references": ["red"], "question_types": ["color"]}
    assert metric.compute(**columns)["accuracy"] == 100
    assert metric.compute(**columns, matching="default")["accuracy"] == 0
    metric.add_batch(**columns)
    assert metric.compute()["accuracy"] == 100
    with pytest.raises(ValueError, match="no option 'matchign'"):
        evaluate.load(zsvqa_hf.METRIC_PATH, cache_dir=str(tmp_path), matchign="lenient")


def test_invalid_batch_is_rejected_and_keeps_previous_rows(metric):
    with pytest.raises(ValueError, match="nothing to score"):
        metric.compute()
    metric.add_batch(**TEXT)
    for batch, message in [
        (IDS, "differs from the first"),
        ({**TEXT, "predictions": ["a", "b", None, "c"]}, r"predictions\[2\] is None"),
        ({**TEXT, "predictions": ["a"]}, "predictions has 1 items"),
        ({**TEXT, "question_types": None}, "question_types is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            metric.add_batch(**batch)
    with pytest.raises(ValueError, match="no matching mode"):
        metric.compute(matching="fuzzy")
    assert metric.compute()["count"] == 4


@pytest.mark.slow
def test_two_processes_gather_rows_including_empty_rank(tmp_path):
    script = f"""
import sys, evaluate, zsvqa_hf
rank = int(sys.argv[1])
for boundary, columns in [(1, {TEXT!r}), (0, {IDS | {"image_ids": [1, 2, 3, 4]}!r}), (4, {MULTIPLE_REFERENCES!r})]:
    settings = dict(num_process=2, process_id=rank, experiment_id=str(boundary))
    settings |= dict(cache_dir={str(tmp_path)!r}, timeout=300)
    metric = evaluate.load(zsvqa_hf.METRIC_PATH, **settings)
    rows = slice(boundary, None) if rank else slice(boundary)
    result = metric.compute(**{{name: column[rows] for name, column in columns.items()}})
    print(result and (result["count"], result["accuracy"], "intervals" in result))
"""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1", "USE_TORCH": "0"}
    processes = [
        subprocess.Popen([sys.executable, "-c", script, rank], stdout=subprocess.PIPE, text=True, env=environment)
        for rank in "01"
    ]
    first, second = (process.communicate()[0].splitlines() for process in processes)
    assert (first, second) == (["(4, 50.0, False)", "(4, 50.0, True)", "(4, 50.0, False)"], ["None"] * 3)


def test_metric_card_example_runs():
    card = Path(zsvqa_hf.METRIC_PATH, "README.md").read_text("utf-8")
    names = {}
    exec(card.split("```python")[1].split("```")[0], names)
    assert all(f"`{key}" in card for key in names["result"])


@pytest.mark.slow
def test_reference_type_is_inferred_or_declared(metric):
    columns = {"predictions": ["a"], "references": [["a", "b", "c", "d"]], "question_types": ["t"]}
    assert metric.compute(**columns)["accuracy"] == 100
    assert metric.compute(**columns, reference_type="votes")["accuracy"] == 25
    with pytest.raises(ValueError, match="Choose votes or alternatives"):
        metric.compute(**columns, reference_type="ballots")
