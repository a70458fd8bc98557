import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.corpora import list_split_files, read_manifest, read_rows

from zsvqa_hf import Prepared, audit, prepare
from zsvqa_hf.dataset.audit import load_current_audit


def test_statistics_match_reference_implementation(zsvqa, prepared):
    outcome = zsvqa("audit", prepared, "--json")
    audit_report = json.loads(outcome.out)
    assert outcome.code == 0 and audit_report["holds"]
    for config in ("zero_shot", "zero_shot_strict"):
        config_report = audit_report["configs"][config]
        train, validation, test = (
            pq.read_table(path).to_pylist() for path in list_split_files(prepared, config).values()
        )
        assert sum(config_report["dropped"].values()) == len(read_rows(prepared)) - len(train + validation + test)

        trained = {word for row in train for word in row["question_words"] + row["answer_words"]}
        seen = [trained.issuperset(row["held_out_words"]) for row in validation + test]
        assert config_report["seen_under_another_type"] == pytest.approx(100 * sum(seen) / len(seen))
        assert (sum(seen) == 0) == (config == "zero_shot_strict")

        statistics, answers = config_report["splits"]["test"], {row["answer"] for row in train}
        assert statistics["images"] == len({row["image_id"] for row in test})
        assert statistics["best_closed_accuracy"] == pytest.approx(
            100 * sum(r["answer"] in answers for r in test) / len(test)
        )
        assert statistics["unseen_in_answer"] == sum(
            not set(r["held_out_words"]) & set(r["question_words"]) for r in test
        )


def test_text_output_contains_published_tables(zsvqa, prepared):
    printed = zsvqa("audit", prepared).out
    assert all(
        part in printed for part in ("Table 2", "Table 3", "Rows dropped", "synthetic", "All 43 invariants hold")
    )


@pytest.mark.slow
def test_recorded_audit_of_unchanged_dataset_equals_recomputed_one(demo_source, tmp_path, monkeypatch):
    source = shutil.copytree(demo_source, tmp_path / "source")
    min(source.rglob("*.jpg")).unlink()
    data = Prepared.open(prepare(source, tmp_path / "data", folds=3, skip_bad_images=True))
    expected = audit(data)
    monkeypatch.delattr(Prepared, "read")
    assert load_current_audit(data) == expected


def find_held_out_row(rows):
    return next(row for row in rows if row["held_out_words"])


def add_word(ending):
    return lambda train, validation, test: train[0]["question_words"].append(
        next(r for r in test if r["question_type"] == train[0]["question_type"])["held_out_words"][0] + ending
    )


@pytest.mark.parametrize(
    ("config", "tamper", "broken"),
    [
        ("zero_shot", lambda train, validation, test: train[0].update(question="Why?"), "fingerprint"),
        ("zero_shot", add_word(""), "No training row has a held-out word"),
        ("zero_shot_strict", add_word("s"), "No training row has a held-out word"),
        ("zero_shot", lambda train, validation, test: test.append(validation.pop()), "words of its own partition"),
        ("zero_shot", lambda train, validation, test: test.append(test[0]), "No question occurs twice"),
        ("zero_shot", lambda train, validation, test: test[0].update(held_out_words=[]), "held_out_words lists"),
        ("zero_shot", lambda train, _, test: train[0].update(image_id=test[0]["image_id"]), "shares no image"),
        ("zero_shot_strict", lambda _, val, test: val[0].update(image_id=test[0]["image_id"]), "share an image"),
        ("zero_shot", lambda train, validation, test: test.pop(), "70/30"),
        ("paired_seen", lambda train, validation, test: test.pop(), "same validation and test rows"),
        ("paired_seen", lambda train, validation, test: train.pop(), "as many rows of each type"),
        ("paired_seen", lambda train, *_: train.remove(find_held_out_row(train)), "keeps each row"),
        ("paired_unseen", lambda train, validation, test: train.append(find_held_out_row(test)), "No training row has"),
        (
            "paired_unseen",
            lambda _, validation, test: validation.append(find_held_out_row(test)),
            "No validation row has",
        ),
        ("paired_unseen", lambda train, _, test: train[0].update(image_id=test[0]["image_id"]), "share an image"),
    ],
)
def test_audit_fails_on_violated_invariant(zsvqa, prepared, tmp_path, config, tamper, broken):
    files = list_split_files(shutil.copytree(prepared, tmp_path / "copy"), config).values()
    splits = [pq.read_table(path).to_pylist() for path in files]
    tamper(*splits)
    for path, rows in zip(files, splits, strict=True):
        pq.write_table(pa.Table.from_pylist(rows, pq.read_schema(path)), path)
    outcome = zsvqa("audit", tmp_path / "copy", "--json")
    invariants = json.loads(outcome.out)["configs"][config]["invariants"]
    assert outcome.code == 1
    assert [invariant["holds"] for invariant in invariants if broken in invariant["statement"]] == [False]


@pytest.mark.parametrize(
    ("word", "broken"), [("what", "above its threshold"), ("the", "No function word"), (None, "share no held-out word")]
)
def test_audit_fails_on_invalid_word_list(zsvqa, prepared, tmp_path, word, broken):
    copy = shutil.copytree(prepared, tmp_path / "copy")
    manifest = read_manifest(copy)
    color = manifest["configs"]["zero_shot"]["types"]["color"]
    color["test"].append(word or color["validation"][0])
    (copy / "manifest.json").write_text(json.dumps(manifest))
    outcome = zsvqa("audit", copy)
    assert outcome.code == 1
    assert broken in " ".join(" ".join(part.partition("\nok")[0] for part in outcome.out.split("BROKEN")[1:]).split())
