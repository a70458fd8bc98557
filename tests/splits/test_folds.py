"""The word folds' properties, checked on the text of seeded random corpora."""

from collections import Counter

import pytest
from support.corpora import make_rows, write_csv

import zsvqa_hf

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("seed", "fold_count"), [(0, 6), (1, 6), (2, 3), (3, 2)])
def test_folds_partition_the_words_and_train_on_equally_many_rows(tmp_path, seed, fold_count):
    source = write_csv(tmp_path / "rows.csv", make_rows(2000, seed))
    data = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(source, tmp_path / "data", seed=seed, folds=fold_count))
    configs = data.list_family_configs("word_fold")
    words = [set(data.held_out_words(config)) for config in configs]
    training = [data.read(config, "train").to_pylist() for config in configs]
    texts = [{word for row in rows for word in row["question"].lower().rstrip("?").split()} for rows in training]
    test = data.read(configs[0], "test")

    assert len(configs) == fold_count and all(words)
    assert sum(map(len, words)) == len(set.union(*words))
    for index, config in enumerate(configs):
        assert [bool(words[index] & text) for text in texts] == [other != index for other in range(fold_count)]
        assert Counter(row["question_type"] for row in training[index]) == Counter(
            row["question_type"] for row in training[0]
        )
        assert data.read(config, "test")["question_id"] == test["question_id"]
        assert {row["image_id"] for row in training[index]}.isdisjoint(test["image_id"].to_pylist())
