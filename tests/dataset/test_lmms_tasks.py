"""An export's lmms-eval tasks, loaded as lmms-eval loads them."""

import io
import json
import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from statistics import fmean

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import zsvqa_hf
from zsvqa_hf.dataset.layout import EXPORT_MANIFEST_NAME
from zsvqa_hf.dataset.lmms_tasks import write_lmms_tasks

REFERENCE_TYPES = ["single", "votes", "alternatives"]
TYPES = ["color", "a, b", "a%2C b", "x: !function os.getcwd\n- {{ 1 }} # 颜色"]


def load_task(directory, name):
    utils = runpy.run_path(str(directory / "lmms-eval/utils.py"))

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("!function", lambda _, node: utils[node.value.removeprefix("utils.")])
    return yaml.load((directory / f"lmms-eval/{name}.yaml").read_bytes(), Loader)


@pytest.fixture(scope="module")
def moved_export(prepared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    return zsvqa_hf.export(prepared, directory / "first", with_images=True).rename(directory / "second")


def build_task(directory, reference_type):
    (directory / "standard").mkdir()
    pq.write_table(pa.table({"question_type": TYPES, "answer": TYPES}), directory / "standard/validation.parquet")
    (directory / EXPORT_MANIFEST_NAME).write_text(json.dumps({"reference_type": reference_type}))
    write_lmms_tasks(directory, {"standard": ["train", "validation"]})
    return load_task(directory, "zsvqa_standard")


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {name: build_task(tmp_path_factory.mktemp(name), name) for name in REFERENCE_TYPES}


def test_task_of_each_config_is_relocatable(prepared, moved_export):
    dataset = zsvqa_hf.Prepared.open(prepared)
    for config in dataset.configs:
        task = load_task(moved_export, f"zsvqa_{config}")
        (path,) = task["dataset_kwargs"]["data_files"].values()
        assert task["test_split"] == dataset.get_reported_split(config)
        assert (
            len(pq.read_table(moved_export / "lmms-eval" / path)) == dataset.get_config(config).rows[task["test_split"]]
        )
    for file in [*moved_export.glob("lmms-eval/*.*"), *moved_export.glob("metrics/*/*.py")]:
        assert not file.is_symlink()
        text = file.read_text("utf-8")
        assert str(moved_export.parent) not in text and not re.search(r"(?m)^\s*(from|import) zsvqa_hf", text)


def test_task_supplies_image_and_prompt(moved_export):
    task = load_task(moved_export, "zsvqa_zero_shot_validation")
    images = dict(zip(*pq.read_table(moved_export / "images").to_pydict().values(), strict=True))
    for doc in datasets.Dataset.from_parquet(str(moved_export / "zero_shot/validation.parquet")):
        (image,) = task["doc_to_visual"](doc)
        assert image.tobytes() == Image.open(io.BytesIO(images[doc["image_id"]]["bytes"])).convert("RGB").tobytes()
    prompt = task["doc_to_text"](doc, task["lmms_eval_specific_kwargs"]["default"])
    assert doc["question"] in prompt and "does not apply" in prompt


def test_doc_to_visual_raises_without_images(tasks):
    with pytest.raises(FileNotFoundError, match="contains no images"):
        tasks["single"]["doc_to_visual"]({"image_id": 1})


answers = st.sampled_from(["red", "Red.", "2", "two", "a dog", "dog", "it’s", "it's"])
references = st.lists(answers, min_size=1, max_size=10)


@given(
    st.lists(st.tuples(st.sampled_from(TYPES), references, answers), min_size=1, max_size=20),
    st.sampled_from(REFERENCE_TYPES),
)
def test_task_metrics_match_score(tasks, rows, reference_type):
    task, has_multiple = tasks[reference_type], reference_type != "single"
    items = defaultdict(list)
    for number, (question_type, answer_lists, prediction) in enumerate(rows):
        doc = {"question_id": number, "question_type": question_type, "answer": answer_lists[0]} | (
            {"answers": answer_lists} if has_multiple else {}
        )
        for metric, item in task["process_results"](doc, [prediction]).items():
            items[metric].append(item)
    aggregations = {entry["metric"]: entry["aggregation"] for entry in task["metric_list"]}
    actual = {name: (fmean if aggregations[name] == "mean" else aggregations[name])(items[name]) for name in items}
    assert not any("," in name for name in aggregations)

    question_types, answer_lists, predictions = map(list, zip(*rows, strict=True))
    result = zsvqa_hf.score(
        predictions,
        answer_lists if has_multiple else [first for first, *_ in answer_lists],
        question_types,
        reference_type=reference_type,
    )
    per_type = [actual.pop(name) for name in list(actual) if name.startswith("accuracy[")]
    assert sorted(per_type) == pytest.approx(
        sorted(question_type["accuracy"] for question_type in result["per_type"].values())
    )
    assert len(actual) == 7 and actual == pytest.approx({name: result[name] for name in actual}, abs=1e-6)


STANDALONE_SCRIPT = """
import importlib.util, json, sys
sys.modules["zsvqa_hf"] = None  # any import of the package raises
import evaluate

export, (docs, columns) = sys.argv[1], json.load(sys.stdin)
metric = evaluate.load(f"{export}/metrics/mean_per_type")
direct = metric.compute(**columns)
metric.add_batch(**columns)

spec = importlib.util.spec_from_file_location("utils", f"{export}/lmms-eval/utils.py")
spec.loader.exec_module(utils := importlib.util.module_from_spec(spec))
items = [utils.process_results(doc, [prediction]) for doc, prediction in zip(docs, columns["predictions"])]
names = [name for name in items[0] if "[" not in name]
task = {name: getattr(utils, f"aggregate_{name}")([item[name] for item in items]) for name in names}
print(json.dumps([direct, metric.compute(), task]))
"""


@pytest.mark.slow
def test_exported_metric_and_task_match_score_without_the_package(moved_export, tmp_path):
    docs = pq.read_table(moved_export / "zero_shot/test.parquet").to_pylist()
    columns = {
        "predictions": [doc["answer"].upper() if index % 3 else "It is red." for index, doc in enumerate(docs)],
        "references": [doc["answer"] for doc in docs],
        "question_types": [doc["question_type"] for doc in docs],
        "image_ids": [doc["image_id"] for doc in docs],
    }
    process = subprocess.run(
        [sys.executable, "-c", STANDALONE_SCRIPT, moved_export],
        input=json.dumps([docs, columns]),
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(tmp_path), "USE_TORCH": "0"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    direct, batched, task = json.loads(process.stdout)
    expected = zsvqa_hf.score(**columns)
    assert 0 < expected["accuracy"] < 100 and "intervals" in expected
    assert direct == batched == expected
    assert len(task) == 7 and task == pytest.approx({name: expected[name] for name in task})
