import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from support.corpora import make_rows
from support.invariants import extract_words

from zsvqa_hf import ZsvqaError, splits
from zsvqa_hf.dataset import preparation
from zsvqa_hf.splits import CONFIGS, PAIRED, find_spec, get_conditions, get_unseen_config, list_specs
from zsvqa_hf.splits.config import TRAIN, Assignment, TokenizedCorpus
from zsvqa_hf.splits.family import SplitFamily, SplitParameters, SplitSpec
from zsvqa_hf.text.spacy_model import DEFAULT_MODEL

CONFIG_NAMES = ["standard", "zero_shot", "zero_shot_strict", "paired_seen", "paired_unseen"]


def build_corpus(**parameters):
    return TokenizedCorpus(pa.Table.from_pylist(make_rows(600)), preparation.load_model(DEFAULT_MODEL), **parameters)


def test_configs_follow_family_and_condition_order():
    assert list(CONFIGS) == CONFIG_NAMES and len(CONFIGS) == 5
    assert list(get_conditions(PAIRED).items()) == [("seen", "paired_seen"), ("unseen", "paired_unseen")]
    assert list(map(get_unseen_config, CONFIGS)) == [*CONFIG_NAMES[:3], "paired_unseen", "paired_unseen"]


def test_config_name_round_trips_through_spec():
    parameters = SplitParameters(seed=3)
    assert [find_spec(name, parameters) for name in CONFIG_NAMES] == list_specs(parameters)
    assert find_spec("paired_seen") == SplitSpec("paired", condition="seen")
    assert find_spec("zero_shot_strict") == SplitSpec("zero_shot_strict")


@pytest.mark.parametrize("name", ["", "paired", "paired_", "paired_other", "standard_", "standard_seen", "zero"])
def test_unknown_config_is_rejected(name):
    assert name not in CONFIGS
    with pytest.raises(ZsvqaError, match=f"There is no config '{name}'. Choose from standard, zero_shot,"):
        CONFIGS[name]


@pytest.mark.slow
def test_package_import_does_not_import_numpy():
    subprocess.run([sys.executable, "-c", "import sys, zsvqa_hf.splits; assert 'numpy' not in sys.modules"], check=True)


@pytest.mark.parametrize("config", CONFIG_NAMES)
def test_unseen_words_are_missing_from_training_rows(config):
    corpus = build_corpus()
    unseen_words = corpus.list_unseen_words(config)
    assert set(unseen_words) == {"color", "counting"}
    assert all(unseen_words.values()) == (config not in ("standard", "paired_seen"))
    for row in corpus.rows.filter(corpus.get_assignment(config).split == TRAIN).to_pylist():
        words = extract_words(row["question"]) + extract_words(row["answer"])
        assert set(unseen_words[row["question_type"]]).isdisjoint(words)


def assign_shards(corpus):
    shard_count, row_indices = corpus.parameters.seed, np.arange(len(corpus.rows))
    return {
        str(shard): Assignment((row_indices % shard_count == shard).astype(np.int8)) for shard in range(shard_count)
    }


# The seed doubles as the number of conditions, so the default parameters define none.
SHARD_FAMILY = SplitFamily(
    list_conditions=lambda parameters: [str(shard) for shard in range(parameters.seed)],
    find_config=lambda condition: replace(CONFIGS["standard"], label=condition) if condition.isdecimal() else None,
    assign=assign_shards,
)


def test_registered_family_derives_its_configs_from_parameters(monkeypatch):
    monkeypatch.setitem(splits.FAMILIES._import_paths, "row_shard", f"{__name__}:SHARD_FAMILY")
    assert list(CONFIGS) == CONFIG_NAMES
    assert CONFIGS["row_shard_11"].label == "11" and get_unseen_config("row_shard_11") == "row_shard_11"
    assert get_conditions("row_shard", SplitParameters(seed=2)) == {"0": "row_shard_0", "1": "row_shard_1"}
    corpus = build_corpus(seed=3)
    assert list(corpus.specs) == [*CONFIG_NAMES, "row_shard_0", "row_shard_1", "row_shard_2"]
    assert corpus.get_assignment("row_shard_1").split[:4].tolist() == [0, 1, 0, 0]
    assert corpus.get_assignment("row_shard_1") is corpus.get_assignment("row_shard_1")
