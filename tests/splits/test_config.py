import os
import random

import pytest
from support import run_cli_process
from support.corpora import make_rows, read_fingerprints, read_rows, write_csv, write_tdiuc

import zsvqa_hf
from zsvqa_hf.dataset.prepared import Prepared

pytestmark = pytest.mark.slow


def test_split_depends_only_on_rows_and_seed(tmp_path):
    rows = make_rows()
    first = read_fingerprints(zsvqa_hf.prepare(write_tdiuc(tmp_path / "a", rows), tmp_path / "first"))
    random.Random(1).shuffle(rows)
    source = write_tdiuc(tmp_path / "b", rows)
    process = run_cli_process("prepare", source, tmp_path / "second", env={**os.environ, "PYTHONHASHSEED": "77"})
    assert process.returncode == 0, process.stderr
    assert read_fingerprints(tmp_path / "second") == first
    reseeded = read_fingerprints(zsvqa_hf.prepare(source, tmp_path / "second", seed=1))
    assert reseeded["standard"] == first["standard"] and reseeded["zero_shot"] != first["zero_shot"]


def test_published_fingerprints_are_unchanged(tmp_path):
    """If this changes, users' splits change: increment METHOD_VERSION and update the changelog."""
    assert read_fingerprints(zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", make_rows()), tmp_path / "out")) == {
        "standard": "17564580a49fc11c",
        "zero_shot": "c12335f9ed6b94e8",
        "zero_shot_strict": "c7bd931fa37a954d",
        "paired_seen": "a318efcc80444d46",
        "paired_unseen": "e6527feef8b66b42",
    }


@pytest.mark.parametrize("question", ["这是CT还是MRI?", "猫は何色ですか", "แมวสีอะไร", "图中 有 几只 猫"])
def test_rows_in_script_without_spaces_are_excluded(zsvqa, tmp_path, question):
    rows = make_rows()
    rows[0]["question"] = "What does 北京 mean in this café?"
    clean = read_fingerprints(zsvqa_hf.prepare(write_csv(tmp_path / "clean.csv", rows), tmp_path / "clean"))
    unspaced_rows = [{**row, "question_id": number, "question": question} for number, row in enumerate(rows[:40])]
    output = zsvqa("prepare", write_csv(tmp_path / "t.csv", rows + unspaced_rows), tmp_path / "out").out
    assert read_fingerprints(tmp_path / "out") == clean and len(read_rows(tmp_path / "out")) == 300
    assert "Excluded 40 of 340 rows" in output
    assert "Excluded 40 of 340 rows" in Prepared.open(tmp_path / "out").notes("zero_shot")[0]
    assert (
        "Every question is in a script"
        in zsvqa("prepare", write_csv(tmp_path / "all.csv", unspaced_rows), tmp_path / "b").err
    )


def test_prepare_warns_if_most_rows_and_types_are_dropped(zsvqa, tmp_path):
    rows = make_rows(600)
    for number, row in enumerate(rows[150:]):
        row["question_type"] = f"small {number % 150}"
    output = " ".join(zsvqa("prepare", write_csv(tmp_path / "t.csv", rows), tmp_path / "out").out.split())
    rows_note, types_note = Prepared.open(tmp_path / "out").notes("zero_shot")
    assert f"keeps only {len(read_rows(tmp_path / 'out', 'zero_shot'))} of 600" in rows_note
    assert "Most question types are lost" in types_note and "of 152" in types_note
    assert rows_note in output and types_note in output
