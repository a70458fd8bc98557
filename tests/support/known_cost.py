"""A dataset in which an unseen word has a known cost."""

import random

import pytest

import zsvqa_hf
from support import corpora


@pytest.fixture(scope="session")
def synthetic_data(tmp_path_factory):
    """Each noun has a fixed color, so only a model that was trained on the noun can answer."""
    directory, rng = tmp_path_factory.mktemp("known_cost"), random.Random(0)
    nouns = [first + second for first in corpora.NOUNS[:3] for second in corpora.NOUNS[17:]]
    color = {noun: rng.choice(["red", "blue", "green", "white"]) for noun in nouns}
    rows = [
        {"question_id": k, "image_id": k // 2, "question": f"What color is the {noun}?", "answer": color[noun]}
        | {"question_type": "ab"[k % 2]}
        for k, noun in enumerate(rng.choices(nouns, k=4000))
    ]
    return zsvqa_hf.Prepared.open(
        zsvqa_hf.prepare(corpora.write_csv(directory / "q.csv", rows), directory / "prepared", folds=6)
    )


@pytest.fixture
def write_answers(synthetic_data, tmp_path):
    def write(name, wrong=lambda row: False):
        rows = synthetic_data.read("paired_seen", "test").to_pylist()
        records = [{"question_id": row["question_id"], "answer": "" if wrong(row) else row["answer"]} for row in rows]
        return corpora.write_csv(tmp_path / name, records)

    return write
