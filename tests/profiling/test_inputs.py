import gzip
import json
import re

import datasets
import pandas as pd
import pytest

from zsvqa_hf import ZsvqaError, profile
from zsvqa_hf.dataset.prepared import Prepared

TEXTS = ["What is it, a café?", "None", 'Who said "hi"?']
LINES = "\n".join(TEXTS)
RECORDS = [{"question": text, "image_id": 1} for text in TEXTS]
FILES = {
    "plain.txt": LINES,
    "no_suffix": LINES + "\n",
    "windows.TXT": "\ufeff" + "\r\n\r\n".join(f" {text} " for text in TEXTS),
    "mac.txt": "\r".join(TEXTS),
    "packed.txt.gz": gzip.compress(LINES.encode()),
    "sheet.csv": 'My captions\n\nid;Caption\n1;What is it, a café?\n;\n2;None\n3;"Who said ""hi""?"\n',
    "sheet.txt": "id\tquestion\n" + "\n".join(f"1\t{text}" for text in TEXTS),
    "rows.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "rows.json": json.dumps(RECORDS),
    "squad.json": json.dumps({"data": [{"paragraphs": [{"qas": RECORDS[:1]}, {"qas": RECORDS[1:]}]}]}, indent=1),
    "coco.json.gz": gzip.compress(json.dumps({"annotations": [{"caption": f"{name}\n"} for name in TEXTS]}).encode()),
    "vqa.json": json.dumps({"questions": RECORDS}),
}


def profile_words(*sources, **options):
    return profile(*sources, measures="words", chunk_size=4, **options)


def count_texts(*sources, **options):
    return {result["name"]: result["texts"] for result in profile_words(*sources, **options)}


@pytest.mark.parametrize("name", FILES)
def test_all_file_formats_give_equal_profiles(write_file, name):
    assert profile_words(write_file(name, FILES[name])) == profile_words({name.partition(".")[0]: TEXTS})


def test_in_memory_tables_support_column_and_by_type():
    dataset = datasets.Dataset.from_dict({"question": ["Why?"] * 3, "title": TEXTS, "question_type": ["a", "B", "b"]})
    assert (
        profile_words(dataset, column="title")
        == profile_words({"dataset": TEXTS})
        == profile_words({"dataset": dataset["title"]})
    )
    assert profile_words(pd.Series([*TEXTS, None])) == profile_words(TEXTS)
    assert count_texts(dataset, by_type=True) == {"dataset: a": 1, "dataset: b": 2}
    assert count_texts(datasets.DatasetDict(train=dataset, test=dataset.select([0]))) == {"train": 3, "test": 1}
    assert profile_words(dataset.to_pandas()) == profile_words(dataset)


def test_list_of_paths_is_read_as_separate_corpora(write_file):
    first, second = write_file("a/dev.txt", "one"), write_file("b/dev.txt", "one\ntwo")
    assert count_texts([str(first), str(second)]) == {f"dev ({first})": 1, f"dev ({second})": 2}
    with pytest.raises(ZsvqaError, match=r"typo\.txt does not exist"):
        profile_words(["typo.txt", str(first)])


@pytest.mark.parametrize(
    "path", ["typo.txt", "my questions.CSV", "dev.jsonl.gz", "parses.trees", "out/data", "~/data", "./questions"]
)
def test_list_item_with_path_syntax_must_exist(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in [path], (path, "What is it?"), {"name": [path]}:
        with pytest.raises(ZsvqaError, match=f"{re.escape(repr(path))} looks like a path, but does not exist"):
            profile_words(source)
    assert count_texts(pd.Series([path])) == {"texts": 1}


def test_texts_that_mention_paths_remain_texts():
    assert count_texts(["Is it 1/2 full?", "What is in notes.txt?", "U.S.", "3.5", "example.com", ""]) == {"texts": 5}
    assert count_texts(["robots.txt", *TEXTS * 100]) == {"texts": 301}


def test_listed_directory_is_a_source(demo_source):
    assert count_texts([str(demo_source)]) == count_texts(demo_source)


def test_config_and_split_select_rows_of_prepared_dataset(prepared, demo_source):
    dataset = Prepared.open(prepared)
    standard, zero_shot = (dataset.get_config(name).rows for name in ("standard", "zero_shot"))
    assert (
        count_texts(prepared).items()
        >= {"standard/validation": standard["validation"], "zero_shot/test": zero_shot["test"]}.items()
    )
    assert count_texts(prepared, config="zero_shot") == {"zero_shot": sum(zero_shot.values())}
    assert count_texts(prepared, config="zero_shot", split="train") == {"zero_shot/train": zero_shot["train"]}
    assert count_texts(prepared, split="test")["zero_shot/test"] == zero_shot["test"]
    types = dataset.read("zero_shot", "test")["question_type"].to_pylist()
    assert count_texts(prepared, config="zero_shot/test", by_type=True) == {
        f"zero_shot/test: {name}": types.count(name) for name in types
    }
    (full_config,), (source,) = profile_words(prepared, config="standard"), profile_words(demo_source)
    assert (full_config["tokens"], full_config["sttr"]) == (source["tokens"], source["sttr"])
    assert "synthetic" in full_config["notes"][0]
    with pytest.raises(ZsvqaError, match="no split 'dev'"):
        profile_words(prepared, split="dev")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", " \n\n", "contains no text"),
        ("latin.txt", "café".encode("latin-1"), "not UTF-8"),
        ("cut.txt.gz", gzip.compress(LINES.encode())[:-9], "damaged"),
        ("long.txt", "short\n" + "x" * 100_001, "text 2 is over 100,000 bytes"),
        ("other.csv", "id,title\n1,hello", "no column 'question' or 'caption'.*'title'"),
        ("squad.json", '{"data": [{"paragraphs": [{"qas": [{}]}]}]}', r"data\[0\].paragraphs\[0\].qas\[0\]"),
        ("instances.json", '{"annotations": [{"bbox": []}]}', "caption"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_invalid_file_error_names_file_and_cause(write_file, name, content, message):
    with pytest.raises(ZsvqaError, match=f"{name}.*{message}"):
        profile_words(write_file(name, content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": "words,sintax"}, "no measure 'sintax'"),
        ({"measures": []}, "`measures=` is empty"),
        ({"decay": 0}, "`decay=`"),
        ({"chunk_size": 0}, "`chunk_size=`"),
        ({"config": "standard"}, "prepared dataset"),
        ({"by_type": True}, "no question types"),
        ({"trees": ["a", "b"]}, "`trees=` once for each"),
        ({"detections": ["a", "b"]}, "`detections=` once"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ZsvqaError, match=message):
        profile(TEXTS, **options)


def test_list_item_that_is_invalid_as_file_name_is_text():
    (result,) = profile(["long " * 300, "a\0b", "short"], measures="words")
    assert result["texts"] == 3


def test_tilde_is_expanded_in_list_items(prepared, monkeypatch, tmp_path):
    (file := tmp_path / "questions.txt").write_text(LINES, encoding="utf-8")
    for source in prepared, file:
        monkeypatch.setenv("HOME", str(source.parent))
        assert profile([f"~/{source.name}"], measures="words") == profile(source, measures="words")
