import importlib.util
import json
import os
import shutil
import subprocess
import sys

import datasets
import pandas
import pytest
from support import ROOT
from support.corpora import make_rows, read_rows, write_csv, write_tdiuc

import zsvqa_hf

pytestmark = pytest.mark.slow

CONFIGS = ("standard", "zero_shot", "zero_shot_strict", "paired_seen", "paired_unseen")

LOAD_WITHOUT_PACKAGE = """
import json, sys
sys.modules["zsvqa_hf"] = None
import datasets
loaded = [datasets.load_dataset(sys.argv[1], "zero_shot", streaming=streaming) for streaming in (False, True)]
"""
LOAD_WITH_SCRIPT = """
import json, sys
import datasets
def load(config, **options):
    return datasets.load_dataset(sys.argv[1], config, data_dir=sys.argv[2], trust_remote_code=True, **options)
loaded = [*map(load, sys.argv[3:]), load("zero_shot", streaming=True)]
"""
PRINT_ROWS = """
rows = [[{**row, "image": row["image"].size} for split in splits.values() for row in split] for splits in loaded]
print(json.dumps([datasets.__version__, *rows]))
"""


def run_python(code, *args, cwd, use_datasets_3):
    environment = {**os.environ, "HF_HOME": str(cwd / "hf"), "HF_HUB_OFFLINE": "1"}
    if use_datasets_3:
        if "DATASETS_3_PATH" not in os.environ:
            pytest.skip("needs $DATASETS_3_PATH, a directory with datasets 3.6; .ci/run installs one")
        environment["PYTHONPATH"] = os.pathsep.join([os.environ["DATASETS_3_PATH"], str(ROOT)])
    process = subprocess.run(
        [sys.executable, "-c", code + PRINT_ROWS, *args], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    version, *results = json.loads(process.stdout)
    assert version == ("3.6.0" if use_datasets_3 else datasets.__version__)
    return results


def read_expected_rows(directory, config):
    return [{**row, "image": [224, 224]} for row in read_rows(directory, config)]


def build_with_script(**options):
    spec = importlib.util.spec_from_file_location("tdiuc", f"{zsvqa_hf.DATASET_SCRIPT_PATH}/tdiuc.py")
    spec.loader.exec_module(sys.modules.setdefault("tdiuc", importlib.util.module_from_spec(spec)))
    builder = sys.modules["tdiuc"].Tdiuc(**options)
    builder.download_and_prepare()
    return builder.as_dataset()


@pytest.mark.parametrize("use_datasets_3", [False, True], ids=["current", "3.6"])
def test_moved_directory_loads_without_package(prepared, tmp_path, use_datasets_3):
    moved = shutil.copytree(prepared, tmp_path / "some where" / "else")
    assert (
        run_python(LOAD_WITHOUT_PACKAGE, moved, cwd=tmp_path, use_datasets_3=use_datasets_3)
        == [read_expected_rows(prepared, "zero_shot")] * 2
    )


def test_script_returns_prepared_rows_on_datasets_3(prepared, demo_source, tmp_path):
    prepared = zsvqa_hf.prepare(prepared, tmp_path / "with-folds", folds=6)
    configs = (*CONFIGS, "word_fold_3")
    results = run_python(
        LOAD_WITH_SCRIPT, zsvqa_hf.DATASET_SCRIPT_PATH, demo_source, *configs, cwd=tmp_path, use_datasets_3=True
    )
    assert results == [read_expected_rows(prepared, config) for config in (*configs, "zero_shot")]


@pytest.mark.parametrize("config", CONFIGS)
def test_builder_and_load_return_prepared_rows(prepared, demo_source, config):
    expected = datasets.load_dataset(str(prepared), config)
    for loaded in (
        build_with_script(config_name=config, data_dir=str(demo_source)),
        zsvqa_hf.load(demo_source, config),
    ):
        assert list(loaded) == list(expected)
        for split, rows in expected.items():
            assert loaded[split].features == rows.features
            assert loaded[split].data.to_pylist() == rows.data.to_pylist()


def test_builder_and_load_build_six_folds_by_default(demo_source, tmp_path):
    expected = read_rows(zsvqa_hf.prepare(demo_source, tmp_path / "out", folds=6), "word_fold_3")
    for loaded in (
        build_with_script(config_name="word_fold_3", data_dir=str(demo_source)),
        zsvqa_hf.load(demo_source, "word_fold_3"),
    ):
        assert [row for split in loaded.values() for row in split.data.to_pylist()] == expected
    assert any(
        build_with_script(config_name="word_fold_6", data_dir=str(demo_source), folds=7)["test"]["held_out_words"]
    )


def test_loaders_invalidate_cache_when_source_or_seed_changes(tmp_path):
    source = tmp_path / "source"
    loaders = [
        lambda **settings: datasets.load_dataset(
            str(zsvqa_hf.prepare(source, tmp_path / "out", **settings)), "zero_shot"
        ),
        lambda **settings: zsvqa_hf.load(source, "zero_shot", **settings),
        lambda **settings: build_with_script(config_name="zero_shot", data_dir=str(source), **settings),
    ]
    earlier_results = []
    for data_seed, settings in ((0, {}), (1, {}), (1, {"seed": 5})):
        write_tdiuc(source, make_rows(seed=data_seed))
        first, *others = (loader(**settings)["test"].to_list() for loader in loaders)
        assert others == [first, first] and first not in earlier_results
        earlier_results.append(first)


def test_unknown_config_error_lists_available_configs(prepared):
    with pytest.raises(zsvqa_hf.ZsvqaError, match="Choose from standard, zero_shot, zero_shot_strict"):
        zsvqa_hf.load(prepared, "zeroshot")


def test_in_memory_sources_use_separate_cache_directories(tmp_path):
    first, second = (pandas.DataFrame(make_rows(seed=seed)) for seed in (0, 1))
    streamed = zsvqa_hf.load(first, split="train", streaming=True)
    zsvqa_hf.load(second)
    assert [row["question"] for row in streamed] == list(first[first.split == "train"].question)


def test_card_escapes_markup_in_source_name(tmp_path):
    out = zsvqa_hf.prepare(write_csv(tmp_path / "<img src=x> *a*: [b].csv", make_rows()), tmp_path / "out")
    assert "# &#60;img src&#61;x&#62; &#42;a&#42;&#58; &#91;b&#93;," in (out / "README.md").read_text()
    assert len(datasets.load_dataset(str(out), "standard")["train"]) == 200
