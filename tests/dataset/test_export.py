import io
import json
import shutil

import datasets
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from support import ROOT
from support.corpora import make_rows, read_fingerprints, read_manifest, read_rows, write_csv, write_image, write_tdiuc

import zsvqa_hf
from zsvqa_hf.io.files import PARTIAL_SUFFIX
from zsvqa_hf.io.image_metadata import strip_metadata
from zsvqa_hf.io.images import open_rgb

pytestmark = pytest.mark.slow

ROWS = make_rows(images=60)


def read_all_text(directory):
    """Return the content of every file of an export, as text."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return "".join(str(pq.read_table(f).to_pydict()) if f.suffix == ".parquet" else f.read_text() for f in files)


@pytest.mark.parametrize("with_images", [False, True])
def test_export_omits_local_paths_and_stores_each_image_once(zsvqa, prepared, tmp_path, with_images):
    out = tmp_path / "hub"
    assert zsvqa("export", prepared, out, *(["--with-images"] if with_images else [])).code == 0
    for config in ("paired_seen", "zero_shot"):
        loaded = datasets.load_dataset(str(out), config)
        assert [row for split in loaded.values() for row in split] == [
            {name: value for name, value in row.items() if name != "image"} for row in read_rows(prepared, config)
        ]
    card = (out / "README.md").read_text()
    assert "synthetic" in card and f"| {len(loaded['test'])} |" in card and "cc-by" not in card
    assert tmp_path.parent.name not in read_all_text(out)
    assert ("images" in datasets.get_dataset_config_names(str(out))) == with_images
    if with_images:
        images = datasets.load_dataset(str(out), "images", split="train")
        assert list(images["image_id"]) == list(range(1, 151))
        assert images[0]["image"].size == (224, 224)
        assert {cell["path"] for cell in images.data["image"].to_pylist()} == {None}
    assert "already exists" in zsvqa("export", prepared, out).err


def test_exports_with_same_name_have_distinct_cache_keys(tmp_path):
    source = write_tdiuc(tmp_path / "source", ROWS)
    for seed, color in enumerate(("red", "blue")):
        for image_id in range(1, 61):
            Image.new("RGB", (image_id, 4), color).save(write_image(tmp_path / color / f"{image_id}.png"))
        prepared = zsvqa_hf.prepare(source, tmp_path / f"out{seed}", seed=seed, images=tmp_path / color)
        shutil.rmtree(tmp_path / "hub", ignore_errors=True)
        hub = str(zsvqa_hf.export(prepared, tmp_path / "hub", with_images=True))
        ids = [row["question_id"] for split in datasets.load_dataset(hub, "zero_shot").values() for row in split]
        assert ids == [row["question_id"] for row in read_rows(prepared, "zero_shot")]
        image = datasets.load_dataset(hub, "images", split="train")[0]["image"]
        assert image.tobytes() == Image.new("RGB", (1, 4), color).tobytes()


@pytest.mark.parametrize("column", ["image", "image_id"])
def test_exported_ids_omit_local_directories(tmp_path, column):
    def get_path(image_id):
        return tmp_path / ("ann_private", "bob_private")[image_id % 2] / "images" / f"{image_id // 2}.png"

    for image_id in range(1, 61):
        write_image(get_path(image_id), (image_id, 0, 0))
    rows = [{"question": row["question"], "answer": row["answer"], column: get_path(row["image_id"])} for row in ROWS]
    out = zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", rows), tmp_path / "out")
    assert len({row["image"]["path"] for row in read_rows(out)}) == 60
    published = read_all_text(zsvqa_hf.export(out, tmp_path / "hub", with_images=True))
    assert "_private" not in published and tmp_path.name not in published


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("JPEG", {"comment": b"by Ann", "xmp": b"<x>Ann</x>"}),
        ("JPEG", {"progressive": True}),
        ("MPO", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("PNG", {}),
        ("WEBP", {"xmp": b"<x>Ann</x>"}),
        ("TIFF", {}),
    ],
)
def test_strip_metadata_preserves_pixels(tmp_path, image_format, options):
    tags, text = Image.Exif(), PngImagePlugin.PngInfo()
    tags[ExifTags.Base.Artist], tags[ExifTags.Base.Orientation] = "Ann", 6
    tags[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    text.add_text("Author", "Ann")
    source_image = Image.effect_mandelbrot((64, 40), (-2, -1, 1, 1), 50).convert("RGB")
    source_image.save(path := tmp_path / "image", image_format, exif=tags.tobytes(), pnginfo=text, **options)
    assert b"Ann" in path.read_bytes()
    published = Image.open(io.BytesIO(content := strip_metadata(str(path))))
    assert b"Ann" not in content and set(published.getexif()) <= {ExifTags.Base.Orientation}
    assert open_rgb(published).size == (40, 64) and open_rgb(published).tobytes() == open_rgb(path).tobytes()


@pytest.mark.parametrize("image_format", ["jpg", "png", "webp"])
def test_export_keeps_fingerprints_when_images_differ_only_in_metadata(zsvqa, tmp_path, image_format):
    for image_id in range(1, 61):
        write_image(tmp_path / f"images/{image_id}.{image_format}")
    sender = zsvqa_hf.prepare(write_csv(tmp_path / "rows.csv", ROWS), tmp_path / "sender", images=tmp_path / "images")
    assert zsvqa("export", sender, tmp_path / "hub", "--with-images").code == 0
    for export in tmp_path / "hub", zsvqa_hf.export(tmp_path / "hub", tmp_path / "passed-on", with_images=True):
        assert zsvqa_hf.audit(export)["holds"]
        assert read_fingerprints(zsvqa_hf.prepare(export, tmp_path / "receiver")) == read_fingerprints(sender)
    exported_images = datasets.load_dataset(str(tmp_path / "hub"), "images")["train"]["image"]
    assert {source_image.tobytes() for source_image in exported_images} == {
        open_rgb(tmp_path / f"images/1.{image_format}").tobytes()
    }


def test_export_removes_stale_partial_directory(prepared, tmp_path):
    (tmp_path / f".hub{PARTIAL_SUFFIX}/standard").mkdir(parents=True)
    zsvqa_hf.export(prepared, tmp_path / "hub")
    assert [path.name for path in tmp_path.iterdir()] == ["hub"]


def test_export_is_usable_without_original_files_or_cache(zsvqa, demo_source, tmp_path, monkeypatch):
    sender = tmp_path / "sender"
    monkeypatch.setenv("ZSVQA_CACHE", str(sender / "cache"))
    prepared = zsvqa_hf.prepare(shutil.copytree(demo_source, sender / "source"), sender / "prepared")

    def train_and_score(data, run):
        assert zsvqa("train", "--data", data, "--config", "paired_unseen", "--model", "bow", "--output", run).code == 0
        return json.loads(zsvqa("score", "--data", data, "--pred_ann", run, "--json").out)

    def read_pixels(data):
        return {i: open_rgb(path).tobytes() for i, path in zsvqa_hf.Prepared.open(data).image_paths().items()}

    sent = train_and_score(prepared, sender / "run"), zsvqa_hf.audit(prepared), read_pixels(prepared)
    split, hub = read_fingerprints(prepared), zsvqa_hf.export(prepared, tmp_path / "hub", with_images=True)
    shutil.rmtree(sender)
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "empty cache"))

    assert (train_and_score(hub, tmp_path / "run"), zsvqa_hf.audit(hub), read_pixels(hub)) == sent
    assert zsvqa_hf.load(hub, "zero_shot", split="test")[0]["image"].size == (224, 224)
    assert "No output directory is given" in zsvqa("prepare", hub).err
    assert "is not a zsvqa dataset" in zsvqa("prepare", demo_source, hub).err
    again = zsvqa_hf.prepare(hub, tmp_path / "again")
    (hub / "images/00000-of-00001.parquet").rename(hub / "images/00000-of-00002.parquet")
    assert "lacks some of its files" in zsvqa("audit", hub).err
    shutil.rmtree(tmp_path / "empty cache")
    assert read_fingerprints(again) == split and read_pixels(again) == sent[2]


def test_prepare_attaches_images_to_export_by_name(tmp_path):
    rows = [{**row, "image": f"/far/away/photo-{row['image_id']}.png"} for row in ROWS]
    hub = zsvqa_hf.export(zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", rows), tmp_path / "out"), tmp_path / "hub")
    assert "away" not in read_all_text(hub)
    paths = {i: str(write_image(tmp_path / f"mine/photo-{i}.png")) for i in range(1, 61)}
    received = zsvqa_hf.prepare(hub, tmp_path / "received", images=tmp_path / "mine")
    assert zsvqa_hf.Prepared.open(received).image_paths() == paths


def test_format_1_export_supports_audit_and_prepare(tmp_path):
    released = ROOT / "tests/release/format_1"
    assert zsvqa_hf.audit(released / "export")["holds"]
    out = zsvqa_hf.prepare(released / "export", tmp_path / "out")
    assert read_fingerprints(released / "prepared").items() < read_fingerprints(out).items()
    assert read_manifest(out)["has_images"] and zsvqa_hf.audit(out)["holds"]
