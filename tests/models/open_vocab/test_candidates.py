import gzip
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.tiny_encoders import GENERAL_WORDS

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.models.candidates import read_answer_list, select_new_answers
from zsvqa_hf.runs import Run
from zsvqa_hf.training.train import train


def read_answers(data, config, *splits):
    return {answer for split in splits for answer in data.read(config, split)["answer"].to_pylist()}


@pytest.mark.slow
@pytest.mark.parametrize("config", ["zero_shot", "zero_shot_strict"])
def test_candidates_are_the_training_answers_and_the_word_list(data, unseen_answer_data, encoders, config, tmp_path):
    data = unseen_answer_data if config == "zero_shot" else data
    vocabulary = train(data, config, "open_vocab", tmp_path, epochs=1, **encoders).read_vocabulary()
    trained, held_out = read_answers(data, config, "train"), read_answers(data, config, "validation", "test")
    assert set(vocabulary.answers) == trained
    assert vocabulary.extra_answers == [word for word in GENERAL_WORDS if word not in trained]
    assert held_out - trained, "there must be something to leak"
    assert not (held_out - trained) & set(vocabulary.candidates)


@pytest.mark.slow
def test_held_out_answers_and_words_change_nothing_in_the_model(prepared, encoders, tmp_path):
    other = Prepared.open(shutil.copytree(Prepared.open(prepared).root, tmp_path / "data"))
    for split in "validation", "test":
        rows = other.read("zero_shot", split)
        for name, value in {"answer": "leak", "answer_words": ["leak"], "held_out_words": []}.items():
            column = pa.array([value] * len(rows), rows[name].type)
            rows = rows.set_column(rows.column_names.index(name), name, column)
        pq.write_table(rows, other.get_split_path("zero_shot", split))
    for record in other.manifest.configs["zero_shot"].types.values():
        record.validation = record.test = ["leak"]

    for name, data in ("true", prepared), ("false", other):
        run = train(data, "zero_shot", "open_vocab", tmp_path / name, epochs=1, **encoders)
    assert run.metrics()["accuracy"] == 0
    for name in "vocabulary.json", "lexicon.safetensors", "model.safetensors", "predictions.json":
        assert (tmp_path / "true" / name).read_bytes() == (tmp_path / "false" / name).read_bytes()


@pytest.mark.slow
def test_answer_file_replaces_general_word_list(zsvqa, prepared, encoders, tmp_path):
    answer_file = tmp_path / "answers.txt"
    answer_file.write_text("Traffic Light\nYES\nokapi\n")
    command = ["train", "--data", Prepared.open(prepared).root, "--config", "zero_shot", "--model", "open_vocab"]
    command += ["--image-encoder", encoders["image_encoder"], "--text-encoder", encoders["text_encoder"]]
    command += ["--language-model", encoders["language_model"]]
    command += ["--epochs", 1, "--answers", answer_file, "--unseen-bias", 1000, "--output", tmp_path / "run"]
    assert zsvqa(*command).code == 0
    predictions = (tmp_path / "run/predictions.json").read_text()
    assert predictions.count('"okapi"') + predictions.count('"traffic light"') == predictions.count('"answer"') > 0

    answer_file.write_text("okapi\n")
    assert "contains a run with --answers" in zsvqa(*command).err

    command[command.index(answer_file)] = "all"
    assert zsvqa(*command, "--overwrite").code == 0
    run = Run.open(tmp_path / "run")
    assert set(run.read_vocabulary().candidates) == read_answers(
        Prepared.open(prepared), "standard", "train+validation"
    )
    assert "answer_candidates" in [warning["code"] for warning in run.metrics()["warnings"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"007\nnone\nred, white"),
        ("a.TXT", b"\xef\xbb\xbf\r\nRed,  white \r\n\r\nNone\r\n007\r\nnone\r\n"),
        ("answers", b"007\rnone\rred, white\r"),
        ("a.txt.gz", gzip.compress(b"007\nnone\nred, white", mtime=0)),
        ("a.json", b'["none", "007", "red, white"]'),
        ("a.json", b'[{"answer": "none"}, {"answer": "007"}, {"answer": "red, white"}]'),
        ("a.csv", b'My list\nid;Answer\n1;007\n2;None\n;\n3;"red, white"\n'),
    ],
)
def test_read_answer_list_accepts_each_format(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_answer_list(tmp_path / name) == ["007", "none", "red, white"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "contains no answers"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", b"cat,1\ndog,2\n", "answer"),
        ("a.json", b'["cat",]', "trailing comma"),
        ("a.xlsx", b"PK", "damaged"),
    ],
)
def test_read_answer_list_rejects_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ZsvqaError, match=message):
        read_answer_list(tmp_path / name)


def test_select_new_answers_compares_normalized_forms():
    assert select_new_answers(["2", "red", "3", "three", "does not apply"], ["two", "Red", "doesnotapply"]) == ["3"]
