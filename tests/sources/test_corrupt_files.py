"""Corrupt files parse or raise `ZsvqaError`, and oversized files are rejected before they exhaust memory."""

import base64
import gzip
import io
import json
import random
import sys
import zipfile
from contextlib import suppress

import openpyxl
import pandas as pd
import pytest
from PIL import Image
from support import run_cli_process
from support.corpora import make_rows, write_tdiuc, write_zip

from zsvqa_hf import ZsvqaError
from zsvqa_hf.io.tables import read_all_columns
from zsvqa_hf.sources import open_source

ROWS = make_rows(6)
TRIAL_COUNT = 40
INVALID_VALUES = [
    None,
    "",
    [],
    {},
    [[]],
    [None],
    {"a": 1},
    [{"a": []}],
    ["a", 1],
    True,
    -1,
    1.5,
    10**30,
    "[",
    "\0",
    "\ud800",
]


def make_documents():
    records = [row | {"answers": [{"answer": row["answer"]}, {"answer": "x"}]} for row in ROWS]
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "No"}]
    return {
        "list.json": records,
        "keyed.json": {str(n): {**row, "types": {"structural": "query"}} for n, row in enumerate(ROWS)},
        "annotations.json": {"annotations": [{k: v for k, v in row.items() if k != "question"} for row in records]},
        "conversations.json": [{"id": n, "image": f"{n}.jpg", "conversations": turns} for n in range(3)],
        "columns.json": pd.DataFrame(ROWS).to_dict(),
        "split.json": pd.DataFrame(ROWS).to_dict("split"),
        "coco.json": {"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1, "caption": "A cat."}]},
    }


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    Image.new("L", (4, 4)).save(buffer := io.BytesIO(), "PNG")
    frame = pd.DataFrame(ROWS).assign(answers=lambda frame: [[answer, "x"] for answer in frame["answer"]])
    frame.to_csv(directory / "t.csv")
    frame.to_csv(directory / "t.csv.gz", compression={"method": "gzip", "mtime": 0})
    frame.to_json(directory / "t.jsonl", orient="records", lines=True)
    frame.to_excel(directory / "t.xlsx")
    frame.assign(image=base64.b64encode(buffer.getvalue()).decode()).to_csv(directory / "t.tsv", sep="\t")
    frame.assign(image=[{"bytes": buffer.getvalue()}] * len(ROWS)).to_parquet(directory / "t.parquet")
    write_zip(directory / "t.zip", write_tdiuc(tmp_path_factory.mktemp("tdiuc"), ROWS))
    for name, document in make_documents().items():
        (directory / name).write_text(json.dumps(document))
    return directory


def read_for_every_purpose(path):
    for purpose in ("split", "score", "objects"):
        with suppress(ZsvqaError):
            open_source(path, purpose=purpose).read().rows.validate(full=True)
    with suppress(ZsvqaError):
        read_all_columns(path, ["question_id", "answer"]).validate(full=True)


def corrupt_bytes(data, rng):
    offset, size = rng.randrange(len(data)), rng.choice([1, 1, 4, 40])
    payload = rng.choice([b"", rng.randbytes(size), bytes(rng.choices(b'[]{}",:\n\t\\-0e', k=size)), data[:size]])
    return (
        data[:offset] if rng.random() < 0.1 else data[:offset] + payload + data[offset + rng.choice([0, size, size]) :]
    )


@pytest.mark.parametrize(
    "name", ["t.csv", "t.csv.gz", "t.tsv", "t.jsonl", "t.xlsx", "t.parquet", "t.zip", *make_documents()]
)
@pytest.mark.slow
def test_corrupt_bytes_raise_only_zsvqa_error(samples, tmp_path, name):
    rng, data = random.Random(name), (samples / name).read_bytes()
    for _ in range(TRIAL_COUNT):
        (tmp_path / name).write_bytes(corrupt_bytes(data, rng))
        read_for_every_purpose(tmp_path / name)


def insert_invalid_value(value, rng):
    if not value or not isinstance(value, list | dict) or rng.random() < 0.1:
        return rng.choice(INVALID_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = insert_invalid_value(value[key], rng)
    return value


@pytest.mark.parametrize("name", make_documents())
@pytest.mark.slow
def test_invalid_json_values_raise_only_zsvqa_error(tmp_path, name):
    rng, text = random.Random(name), json.dumps(make_documents()[name])
    for _ in range(TRIAL_COUNT):
        (tmp_path / name).write_text(json.dumps(insert_invalid_value(json.loads(text), rng)))
        read_for_every_purpose(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["t.txt", "t.csv", "t.jsonl"])
def test_utf_16_and_utf_32_are_rejected_with_or_without_bom(tmp_path, name, encoding):
    (tmp_path / name).write_text("question\nWhy?\n", encoding)
    with pytest.raises(ZsvqaError, match=f"{name} is not UTF-8"):
        open_source(tmp_path / name, purpose="profile").read()


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's RLIMIT_DATA")
@pytest.mark.parametrize(("name", "payload"), [("t.csv.gz", b"1,red\n"), ("t.csv.gz", b"a"), ("t.json.gz", b" ")])
@pytest.mark.slow
def test_score_rejects_gzip_above_compression_limit(tmp_path, name, payload):
    import resource

    block = gzip.compress(payload * (10**7 // len(payload)))
    (tmp_path / name).write_bytes(gzip.compress(b"question_id,answer\n") + block * 300)
    process = run_cli_process(
        *("score", "--gt_ann", tmp_path / name, "--pred_ann", tmp_path / name),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2),
    )
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert f"{name} unpacks to over" in process.stderr


@pytest.mark.parametrize("name", ["t.zip", "t.xlsx"])
@pytest.mark.slow
def test_open_source_rejects_zip_above_compression_limit(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("mscoco_val2014_annotations.json", b" " * 101_000_000)
    with pytest.raises(ZsvqaError, match="unpacks to over"):
        open_source(tmp_path / name, purpose="score").read()


def test_open_source_rejects_sheet_above_cell_limit(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["ZZ100000"] = "answer", "x"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(ZsvqaError, match="reaches cell ZZ100000"):
        open_source(tmp_path / "t.xlsx").read()
