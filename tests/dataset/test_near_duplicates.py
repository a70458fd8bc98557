import json
import random
import shutil

import pytest
from PIL import Image, ImageDraw
from support.corpora import make_rows, read_fingerprints, read_manifest, read_rows, write_csv

import zsvqa_hf
from zsvqa_hf.dataset.near_duplicates import group_near_duplicates
from zsvqa_hf.io.digests import hash_file
from zsvqa_hf.io.images import open_rgb

ROWS = [{name: value for name, value in row.items() if name != "split"} for row in make_rows(600, images=60)]
COPIED_IDS = range(1, 16)  # image 45 + n is a copy of image n


def draw_texture(seed, size=(163, 121)):
    return Image.frombytes("RGB", (8, 6), random.Random(seed).randbytes(144)).resize(size, Image.Resampling.BICUBIC)


def draw_chart(heights, title="sales"):
    chart = Image.new("RGB", (320, 240), "white")
    canvas = ImageDraw.Draw(chart)
    canvas.text((140, 5), title, "black", font_size=14)
    for index, height in enumerate(heights):
        canvas.rectangle((30 + 70 * index, 220 - height, 80 + 70 * index, 220), "steelblue")
    return chart


def save_with_metadata(image, path):
    exif = Image.Exif()
    exif[0x010E] = path.name
    image.save(path, "PNG", exif=exif)


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", exif=exif)


COPY_WRITERS = {
    "metadata": save_with_metadata,
    "exif_orientation": save_rotated,
    "jpeg": lambda image, path: image.save(path, "JPEG", quality=40),
    "webp": lambda image, path: image.save(path, "WEBP"),
    "gif": lambda image, path: image.save(path, "GIF"),
    "smaller": lambda image, path: image.resize((image.width // 2, image.height // 2)).save(path, "JPEG"),
    "larger": lambda image, path: image.resize((651, 651)).save(path, "JPEG"),
}


def list_groups(paths):
    labels = group_near_duplicates({hash_file(path).hex(): str(path) for path in paths}).tolist()
    assert len(labels) == len(paths)
    return sorted([index for index, other in enumerate(labels) if other == label] for label in set(labels))


def write_images(directory, *, with_copies):
    directory.mkdir(exist_ok=True)
    writers = list(COPY_WRITERS.values())
    for image_id in range(1, 61):
        if with_copies and image_id - 45 in COPIED_IDS:
            writers[image_id % len(writers)](draw_texture(image_id - 45), directory / f"{image_id}.png")
        else:
            draw_texture(image_id).save(directory / f"{image_id}.png")
    return directory


def read_splits_by_image(directory, config):
    prepared = zsvqa_hf.Prepared.open(directory)
    splits = prepared.get_config(config).rows
    return {i: split for split in splits for i in prepared.read(config, split)["image_id"].to_pylist()}


def count_leaked_copies(directory, config):
    splits = read_splits_by_image(directory, config)
    pairs = [(splits[i], splits[i + 45]) for i in COPIED_IDS if i in splits and i + 45 in splits]
    return sum(first != second and (config != "zero_shot" or "train" in (first, second)) for first, second in pairs)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()  # images next to the table would be attached automatically
    return write_csv(tmp_path / "source/rows.csv", ROWS)


@pytest.mark.parametrize("variant", COPY_WRITERS)
@pytest.mark.parametrize("image", [draw_texture(0), draw_chart([50, 120, 80, 190])], ids=["texture", "chart"])
def test_copy_is_grouped_with_its_original(tmp_path, image, variant):
    image.save(tmp_path / "original.png")
    COPY_WRITERS[variant](image, tmp_path / "copy")
    draw_texture(1).save(tmp_path / "other.png")
    assert list_groups([tmp_path / "original.png", tmp_path / "other.png", tmp_path / "copy"]) == [[0, 2], [1]]


def test_group_may_exceed_neighbor_count(tmp_path):
    paths = [tmp_path / str(index) for index in range(40)]
    for index, path in enumerate(paths):
        save_with_metadata(draw_texture(0, (120 + 40 * (index % 2), 120)), path)
    assert list_groups(paths) == [list(range(40))]


def test_similar_charts_and_uniform_images_are_not_grouped(tmp_path):
    charts = [draw_chart([50, 120, 80, height], title) for height in (190, 186) for title in ("sales", "profit")]
    images = [*charts, Image.new("RGB", (16, 12), "red"), Image.new("RGB", (16, 12), "red")]
    for index, image in enumerate(images):
        save_with_metadata(image, tmp_path / str(index))
    assert list_groups([tmp_path / str(index) for index in range(6)]) == [[index] for index in range(6)]


@pytest.mark.slow
@pytest.mark.parametrize("attach_later", [False, True])
def test_no_config_separates_a_copy_from_its_original(tmp_path, source, attach_later):
    images, output = write_images(tmp_path / "images", with_copies=True), tmp_path / "out"
    if attach_later:
        assert count_leaked_copies(zsvqa_hf.prepare(source, output), "standard") > 0
    zsvqa_hf.prepare(source, output, images=images)
    assert [count_leaked_copies(output, config) for config in read_fingerprints(output)] == [0] * 5
    assert all(row["image"]["path"] == str(images / f"{row['image_id']}.png") for row in read_rows(output))
    assert (len(read_rows(output)) < len(ROWS)) == attach_later
    assert zsvqa_hf.audit(output)["holds"]
    exported = zsvqa_hf.export(output, tmp_path / "export", with_images=True)
    assert read_fingerprints(zsvqa_hf.prepare(exported, tmp_path / "imported")) == read_fingerprints(output)


@pytest.mark.slow
def test_groups_move_no_other_image(tmp_path, source):
    images = write_images(tmp_path / "images", with_copies=False)
    distinct = zsvqa_hf.prepare(source, tmp_path / "distinct", images=images)
    grouped = zsvqa_hf.prepare(source, tmp_path / "grouped", images=write_images(images, with_copies=True))
    for config in "standard", "paired_unseen":
        before, after = read_splits_by_image(distinct, config), read_splits_by_image(grouped, config)
        moved_ids = {image_id for image_id in before.keys() & after.keys() if before[image_id] != after[image_id]}
        assert moved_ids and moved_ids <= set(COPIED_IDS)


@pytest.mark.slow
def test_earlier_release_keeps_rows_and_audit_reports_copies(zsvqa, tmp_path, source):
    images = write_images(tmp_path / "images", with_copies=False)
    output = zsvqa_hf.prepare(source, tmp_path / "out", images=images)
    manifest, fingerprints = read_manifest(output), read_fingerprints(output)
    for record in manifest["configs"].values():
        del record["separates_near_duplicates"]
    (output / "manifest.json").write_text(json.dumps(manifest))
    write_images(images, with_copies=True)

    assert zsvqa("prepare", source, output).code == 0
    assert read_fingerprints(output) == fingerprints
    result = zsvqa("audit", output)
    assert result.code == 1 and "BROKEN standard: No image has a copy or near-duplicate" in result.out
    assert "zsvqa prepare SOURCE NEW_DIRECTORY" in result.out


@pytest.mark.slow
def test_audit_fails_when_images_have_moved(zsvqa, tmp_path, source):
    output = zsvqa_hf.prepare(source, tmp_path / "out", images=write_images(tmp_path / "images", with_copies=False))
    moved = shutil.move(tmp_path / "images", tmp_path / "moved")
    result = zsvqa("audit", output)
    assert result.code == 1 and "No image has a copy" not in result.out and "--images DIR" in result.out
    assert zsvqa_hf.audit(zsvqa_hf.prepare(output, images=moved))["holds"]


@pytest.mark.slow
def test_prepare_load_and_export_read_each_common_format(tmp_path, source):
    suffixes = ["jpg", "png", "webp", "gif", "bmp", "tiff"]
    paths = {image_id: tmp_path / f"images/{image_id}.{suffixes[image_id % 6]}" for image_id in range(1, 61)}
    (tmp_path / "images").mkdir()
    for image_id, path in paths.items():
        draw_texture(image_id).save(path)
    expected = {image_id: open_rgb(path).tobytes() for image_id, path in paths.items()}

    output = zsvqa_hf.prepare(source, tmp_path / "out", images=tmp_path / "images")
    for directory in output, zsvqa_hf.export(output, tmp_path / "export", with_images=True):
        rows = (row for split in zsvqa_hf.load(directory).values() for row in split)
        assert {row["image_id"]: row["image"].tobytes() for row in rows} == expected
