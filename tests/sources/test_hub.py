"""Directories in the Hub layout, and `hf://` addresses against a mock Hub on the loopback interface."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image
from support.corpora import make_rows

import zsvqa_hf
from zsvqa_hf import ZsvqaError
from zsvqa_hf.sources import open_source, read_references

ROWS = make_rows()
SPLITS = {
    name: [row for row in ROWS if row["split"] == name[:5].removesuffix("id")] for name in ("train", "validation")
}
COMMIT = "a" * 40


def make_image_cell(image_id):
    Image.new("L", (8, 8), image_id).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": f"{image_id}.png"}


def write_shard(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist([{k: v for k, v in row.items() if k != "split"} for row in rows]), path)


def write_card(directory, configs):
    entries = [
        {"config_name": name, "data_files": [{"split": split, "path": f"{name}/{split}-*"} for split in splits]}
        for name, splits in configs.items()
    ]
    (directory / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': entries})}---\n")


@pytest.fixture
def gqa(tmp_path):
    """A dataset in GQA's layout: one config for each split's questions, and one for its images."""
    directory = tmp_path / "gqa"
    for split, rows in SPLITS.items():
        write_shard(directory / f"{split}_instructions/{split}-0.parquet", rows)
        images = [{"id": str(n), "image": make_image_cell(n)} for n in {row["image_id"] for row in rows}]
        write_shard(directory / f"{split}_images/{split}-0.parquet", images)
    write_card(directory, {f"{split}_{part}": [split] for split in SPLITS for part in ("instructions", "images")})
    return directory


def has_expected_images(directory):
    """Return whether the pixel value of every prepared image equals its image id."""
    paths = zsvqa_hf.Prepared.open(directory).image_paths()
    assert len(paths) == 150
    return all(Image.open(path).getpixel((0, 0)) == image_id for image_id, path in paths.items())


@pytest.mark.parametrize("has_card", [True, False])
@pytest.mark.slow
def test_shards_with_embedded_images_are_read_without_the_unlabelled_split(tmp_path, has_card):
    directory = tmp_path / "vqa"
    for split, rows in (SPLITS | {"test": [ROWS[0] | {"question_id": 5, "answer": None}]}).items():
        for shard in (0, 1)[: len(rows)]:
            part = [row | {"image": make_image_cell(row["image_id"])} for row in rows[shard::2]]
            write_shard(directory / f"data/{split}-0000{shard}-of-00002.parquet", part)
    if has_card:
        write_card(directory, {"data": ["train", "validation", "test"]})
    corpus = open_source(directory).read()
    assert corpus.rows.drop_columns("image_name").to_pylist() == open_source(ROWS).read().rows.to_pylist()
    assert corpus.notes == ["Excluded the split 'test' (1 row): no answers."]
    assert has_expected_images(zsvqa_hf.prepare(directory, tmp_path / "out"))


@pytest.mark.slow
def test_source_config_is_required_with_several_configs(gqa):
    with pytest.raises(ZsvqaError, match=r"several configs.*`source_config=`: train_instructions, validation_instr"):
        open_source(gqa)
    with pytest.raises(ZsvqaError, match="has no config 'dev'"):
        open_source(gqa, config="dev")
    assert len(read_references(gqa, config="validation_instructions").rows) == len(SPLITS["validation"])
    assert open_source(gqa, config="train_instructions+validation_instructions").digest == open_source(ROWS).digest
    (profile,) = zsvqa_hf.profile(gqa, source_config="train_instructions", measures="words")
    assert profile["texts"] == len(SPLITS["train"])
    with pytest.raises(ZsvqaError, match="this is not one"):
        open_source(ROWS, config="train")


@pytest.mark.slow
def test_images_are_found_in_a_separate_image_table(gqa, tmp_path):
    assert has_expected_images(
        zsvqa_hf.prepare({split: gqa / f"{split}_instructions" for split in SPLITS}, tmp_path / "a")
    )
    assert has_expected_images(zsvqa_hf.prepare(ROWS, tmp_path / "b", images=sorted(gqa.glob("*_images/*"))))


@pytest.mark.slow
def test_save_to_disk_and_imagefolder_layouts_are_read(tmp_path):
    saved = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in SPLITS.items()})
    saved.save_to_disk(tmp_path / "saved")
    assert open_source(tmp_path / "saved").digest == open_source(ROWS).digest
    for split, rows in SPLITS.items():
        (directory := tmp_path / "image_directory" / split).mkdir(parents=True)
        for row in rows:
            (directory / f"{row['image_id']}.png").write_bytes(make_image_cell(row["image_id"])["bytes"])
        lines = (json.dumps(row | {"file_name": f"{row['image_id']}.png"}) for row in rows)
        (directory / "metadata.jsonl").write_text("\n".join(lines))
    assert has_expected_images(zsvqa_hf.prepare(tmp_path / "image_directory", tmp_path / "out"))


def test_splits_are_detected_from_unambiguous_file_names(tmp_path):
    for name, split in (("trainset.json", "train"), ("validate.json", "validation")):
        (tmp_path / name).write_text(json.dumps(SPLITS[split]))
    assert open_source(tmp_path).digest == open_source(ROWS).digest
    (tmp_path / "train_open.csv").touch()
    with pytest.raises(ZsvqaError, match=r"could be its train split: train_open\.csv, trainset\.json"):
        open_source(tmp_path)


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(ZsvqaError, match="lacks TDIUC's or VQA's four files"):
        open_source(tmp_path)


class MockHubHandler(BaseHTTPRequestHandler):
    """Implements the Hub API endpoints that are required to read the dataset `owner/gqa`."""

    def do_GET(self):
        directory, path = self.server.directory, unquote(urlsplit(self.path).path)
        if not self.headers["Range"]:
            self.server.requests.append(path)
        entries = [
            {"type": "file" if p.is_file() else "directory", "path": p.relative_to(directory).as_posix(), "oid": "0"}
            | {"size": p.stat().st_size}
            for p in sorted(directory.rglob("*"))
        ]
        action, _, name = (path.partition("datasets/owner/gqa")[2].strip("/") + "//").split("/", 2)
        name = name.strip("/")
        if "datasets/owner/gqa" not in path:
            return self.send_body(404, b"", "RepoNotFound")
        if action in ("resolve", "tree") and not (directory / name).exists():
            return self.send_body(404, b"", "EntryNotFound")
        if action == "resolve":
            content = (directory / name).read_bytes()
            if byte_range := self.headers["Range"]:
                start, end = map(int, byte_range.removeprefix("bytes=").split("-"))
                return self.send_body(206, content[start : end + 1])
            return self.send_body(200, content)
        if action == "tree":
            recursive = "recursive=true" in self.path.lower()
            payload = [e for e in entries if Path(name) in Path(e["path"]).parents[: None if recursive else 1]]
        elif action == "paths-info":
            requested_paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            payload = [entry for entry in entries if entry["path"] in requested_paths]
        else:
            payload = {"id": "owner/gqa", "sha": COMMIT}
        return self.send_body(200, json.dumps(payload).encode())

    do_HEAD = do_POST = do_GET

    def send_body(self, status, body, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


# USE_PARQUET_EXPORT is disabled because `datasets` would otherwise query the dataset viewer on an external host.
READ_HUB_SCRIPT = """
import datasets, pytest
from zsvqa_hf import ZsvqaError
from zsvqa_hf.sources import open_source
from zsvqa_hf.sources.images import find_images

datasets.config.USE_PARQUET_EXPORT = False
source = open_source("hf://datasets/owner/gqa", config="validation_instructions")
ids = dict.fromkeys(source.read().rows["image_id"].to_pylist())
print(source.name, len(source.read().rows), len(find_images(ids, source.image_roots, "table")))
for address, message in {
    "typo/gqa": "does not exist",
    "hf://gqa": "not a dataset address",
    "hf://datasets/owner/none": "Could not get hf://datasets/owner/none",
}.items():
    with pytest.raises(ZsvqaError, match=message):
        open_source(address)
"""


@pytest.mark.slow
def test_only_labelled_splits_of_the_selected_config_are_downloaded(gqa, tmp_path):
    unlabelled = {"test": None, "testdev": ""}
    for split, answer in unlabelled.items():
        write_shard(gqa / f"validation_instructions/{split}-0.parquet", [ROWS[0] | {"answer": answer}])
    configs = {f"{split}_{part}": [split] for split in SPLITS for part in ("instructions", "images")}
    write_card(gqa, configs | {"validation_instructions": ["validation", *unlabelled]})
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.directory, server.requests = gqa, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", READ_HUB_SCRIPT]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        server.shutdown()
    assert (process.returncode, process.stdout) == (0, "gqa 100 50\n"), process.stderr
    shards = {Path(path).parent.name for path in server.requests if "/resolve/" in path and path.endswith(".parquet")}
    assert shards == {"validation_instructions", "validation_images"}
    assert not any("/resolve/" in path and "/test" in path for path in server.requests)
    assert not any("typo" in path for path in server.requests)
