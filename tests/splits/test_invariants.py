import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support import get_shared_path
from support.corpora import NOUNS, make_rows, read_manifest, read_rows, write_csv
from support.invariants import check_invariants, extract_words, get_held_out_words, list_inflections, read_type_words

import zsvqa_hf
from zsvqa_hf.dataset.audit import audit
from zsvqa_hf.dataset.prepared import Prepared

pytestmark = pytest.mark.slow


def test_invariants_hold_on_demo(prepared):
    check_invariants(prepared)


def test_invariants_hold_on_cocoqa(tmp_path):
    directory = zsvqa_hf.prepare(get_shared_path("data/cocoqa.zip"), tmp_path / "out")
    check_invariants(directory)
    assert len(read_rows(directory)) == 117_684
    assert {"aboard", "despite", "whose", "since"} <= set(read_type_words(directory)["object"]["function_words"])


def test_invariants_hold_at_tdiuc_scale(tmp_path):
    subprocess.run(
        [sys.executable, get_shared_path("tools/make_tdiuc_scale.py"), tmp_path / "source", "--seed", "3"], check=True
    )
    directory = zsvqa_hf.prepare(tmp_path / "source", tmp_path / "out", thresholds="paper")
    check_invariants(directory)
    audit_report = audit(Prepared.open(directory))
    assert audit_report["holds"]
    assert (
        sum(audit_report["configs"]["zero_shot"]["splits"][split]["questions"] for split in ("validation", "test"))
        >= 175_000
    )
    assert len(audit_report["configs"]["zero_shot_strict"]["splits"]["test"]["types"]) == 12
    assert not read_manifest(directory)["source"]["full_tdiuc"]


@settings(max_examples=20)
@given(count=st.integers(40, 400), images=st.integers(5, 200), types=st.integers(1, 5), seed=st.integers(-5, 2**40))
def test_invariants_hold_on_random_corpora(tmp_path_factory, count, images, types, seed):
    rng, directory = random.Random(seed), tmp_path_factory.mktemp("random")
    vocabulary = [*NOUNS[:8], "the", "?", *NOUNS[8:], "while", "Zebra", "parked", "parking", "park", "café", "t-shirt"]

    def generate_text(max_words):
        weights = [rank**-1.5 for rank in range(1, len(vocabulary) + 1)]
        return " ".join(rng.choices(vocabulary, weights, k=rng.randint(1, max_words)))

    rows = [
        {
            "image_id": rng.randrange(images),
            "question": generate_text(4),
            "answer": generate_text(1),
            "type": rng.randrange(types),
        }
        for _ in range(count)
    ]
    try:
        output_directory = zsvqa_hf.prepare(write_csv(directory / "rows.csv", rows), directory / "out", seed=seed)
    except zsvqa_hf.ZsvqaError as error:
        assert "too small to split" in str(error)
        reject()
    check_invariants(output_directory)
    assert audit(Prepared.open(output_directory))["holds"]


def test_training_references_contain_no_held_out_word(tmp_path):
    rng, rows = random.Random(0), make_rows(3000)
    for row in rows:
        answer = rng.choices(NOUNS, [rank**-1.3 for rank in range(1, len(NOUNS) + 1)])[0]
        row["answers"] = [answer] * 4 + [rng.choice([answer, answer, "cat", f"a {rng.choice(NOUNS)}s"])]
        del row["answer"]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    dataset = Prepared.open(zsvqa_hf.prepare(tmp_path / "t.json", tmp_path / "out"))
    assert dataset.reference_column == "answers" and audit(dataset)["holds"]
    loaded = zsvqa_hf.load(dataset.root, split="train")
    assert list(loaded["answers"]) == [row["answers"] for row in rows if row["split"] == "train"]

    for config in ("zero_shot", "zero_shot_strict", "paired_unseen"):
        train, test = (dataset.read(config, split).to_pylist() for split in ("train", "test"))
        for row in train:
            words = set(extract_words(" ".join(row["answers"])))
            if config == "zero_shot":
                assert not words & get_held_out_words(read_type_words(dataset.root)[row["question_type"]])
            else:
                assert not words & set().union(*map(list_inflections, dataset.held_out_words(config)))
        trained = {answer.removeprefix("a ") for row in train for answer in row["answers"]}
        unseen = [
            row["answer"] in row["held_out_words"] and trained.isdisjoint(a.removeprefix("a ") for a in row["answers"])
            for row in test
        ]
        assert any(unseen) and (dataset.word_places(config, "test") == "answer").tolist() == unseen
    assert (dataset.word_places("paired_seen", "test") == dataset.word_places("paired_unseen", "test")).all()
    assert unseen == [row["answer"] in row["held_out_words"] for row in test]

    path = dataset.get_split_path("zero_shot_strict", "train")
    train = pq.read_table(path).to_pylist()
    train[0]["answers"][-1] = f"a {min(dataset.held_out_words('zero_shot_strict'))}"
    pq.write_table(pa.Table.from_pylist(train, pq.read_schema(path)), path)
    broken = [
        invariant["statement"]
        for invariant in audit(dataset)["configs"]["zero_shot_strict"]["invariants"]
        if not invariant["holds"]
    ]
    assert "No training row has a held-out word of any type, singular or plural" in broken
