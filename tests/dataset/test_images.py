import io
import json
import shutil
import zipfile
from pathlib import Path

import datasets
import pandas
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.corpora import (
    get_coco_name,
    list_split_files,
    make_rows,
    read_fingerprints,
    read_manifest,
    read_rows,
    write_csv,
    write_image,
    write_tdiuc,
    write_zip,
)
from support.invariants import check_invariants

import zsvqa_hf
from zsvqa_hf.io.images import open_rgb

pytestmark = pytest.mark.slow

ROWS = make_rows(images=60)
IDS = range(1, 61)


@pytest.fixture
def coco(tmp_path):
    for image_id in IDS:
        write_image(tmp_path / "coco" / get_coco_name(image_id))
    return tmp_path / "coco"


def read_image_paths(directory):
    return {row["image_id"]: row["image"] and row["image"]["path"] for row in read_rows(directory)}


def test_prepare_attaches_images_later_and_after_move(zsvqa, tmp_path, coco):
    source, out = write_tdiuc(tmp_path / "source", ROWS), tmp_path / "out"
    assert "No images are attached" in zsvqa("prepare", source, out).out
    split = read_fingerprints(out)
    assert datasets.load_dataset(str(out), "zero_shot")["test"][0]["image"] is None

    assert zsvqa("prepare", source, out, "--images", coco).code == 0
    assert zsvqa("prepare", source, out).code == 0
    assert read_image_paths(out) == {i: str(coco / get_coco_name(i)) for i in IDS}

    moved = coco.rename(tmp_path / "elsewhere")
    shutil.rmtree(source)
    assert "60 of 60 images cannot be used" in zsvqa("prepare", out).err
    assert zsvqa("prepare", out, "--images", moved).code == 0
    assert datasets.load_dataset(str(out), "zero_shot")["test"][0]["image"].size == (16, 12)
    assert read_fingerprints(out) == split
    assert len(list((out / "data").iterdir())) == 1


def test_prepare_distinguishes_coco_visual_genome_and_tdiuc_ids(tmp_path, coco):
    rows = [{**row, "image_id": {1: 90_000_003, 2: 80_000_003}.get(row["image_id"], row["image_id"])} for row in ROWS]
    write_image(write_tdiuc(tmp_path / "source", rows) / "Images/extra/COCO_val2014_000080000003.jpg", "white")
    archive = write_zip(tmp_path / "TDIUC.zip", tmp_path / "source", "TDIUC/")
    assert not read_manifest(zsvqa_hf.prepare(archive, tmp_path / "out"))["has_images"]

    write_image(tmp_path / "vg/VG_100K_2/3.jpg", "blue")
    write_image(tmp_path / "vg/VG_100K/4.jpg", "blue")
    roots = [tmp_path / "vg", write_zip(tmp_path / "train2014.zip", coco)]
    paths = read_image_paths(zsvqa_hf.prepare(tmp_path / "out", tmp_path / "out", images=roots))
    colors = {
        i: tuple(round(c / 255) for c in open_rgb(paths[i]).getpixel((0, 0))) for i in (3, 4, 90_000_003, 80_000_003)
    }
    assert colors == {3: (1, 0, 0), 4: (1, 0, 0), 90_000_003: (0, 0, 1), 80_000_003: (1, 1, 1)}


def test_archive_extraction_stays_inside_cache(tmp_path, coco):
    (coco / get_coco_name(1)).rename(tmp_path / "one.jpg")
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr(f"{tmp_path}/escaped/{get_coco_name(1)}", (tmp_path / "one.jpg").read_bytes())
        archive.writestr(f"../../{get_coco_name(1)}", b"x")
    out = zsvqa_hf.prepare(write_tdiuc(tmp_path / "s", ROWS), tmp_path / "out", images=[coco, tmp_path / "more.zip"])
    assert not (tmp_path / "escaped").exists()
    assert "unpacked" in read_image_paths(out)[1]


def test_unusable_images_are_listed_together_and_skipped_only_on_request(zsvqa, tmp_path, coco):
    rows = [{**row, "image_id": {4: 90_000_004}.get(row["image_id"], row["image_id"])} for row in ROWS]
    source, out = write_tdiuc(tmp_path / "source", rows), tmp_path / "out"
    full_fingerprints = read_fingerprints(zsvqa_hf.prepare(source, tmp_path / "text"))
    (coco / get_coco_name(1)).unlink()
    (coco / get_coco_name(2)).write_bytes((coco / get_coco_name(3)).read_bytes()[:-20])
    (coco / "4.jpg").touch()

    rejected = zsvqa("prepare", source, out, "--images", coco)
    assert rejected.code == 1
    for line in ("COCO images, missing: 1 (id 1)", "COCO images, damaged: 1", "Visual Genome images, empty: 1"):
        assert line in rejected.err

    skipped = zsvqa("prepare", source, out, "--images", coco, "--skip-bad-images")
    assert skipped.code == 0 and "Excluded rows" in skipped.out
    assert len(read_rows(out)) == len(rows) - 15 and all(read_image_paths(out).values())
    assert read_fingerprints(out)["standard"] != full_fingerprints["standard"]
    assert "Excluded rows" in (out / "README.md").read_text()

    for name in (get_coco_name(1), get_coco_name(2), "4.jpg"):
        write_image(coco / name)
    assert read_fingerprints(zsvqa_hf.prepare(out, out, images=coco)) == full_fingerprints


def test_images_are_decoded_by_content_to_upright_rgb(tmp_path, coco):
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    Image.new("L", (16, 12), 90).save(coco / get_coco_name(1))
    Image.new("CMYK", (16, 12)).save(coco / get_coco_name(2))
    Image.new("RGBA", (16, 12), "blue").save(coco / get_coco_name(3), "PNG")
    Image.new("RGB", (12, 16)).save(coco / get_coco_name(4), exif=rotation_exif)
    loaded = zsvqa_hf.load(write_tdiuc(tmp_path / "source", ROWS), images=coco)
    for row in (row for split in loaded.values() for row in split if row["image_id"] < 5):
        assert (row["image"].mode, row["image"].size) == ("RGB", (16, 12))
        assert row["image"].tobytes() == open_rgb(coco / get_coco_name(row["image_id"])).tobytes()


def test_image_paths_resolve_relative_to_table_with_duplicate_base_names(tmp_path):
    def get_name(image_id):
        return f"{'ab'[image_id % 2]}/{image_id // 2}.png"

    for image_id in IDS:
        write_image(tmp_path / "images" / get_name(image_id))
    table = write_csv(tmp_path / "t.csv", [{**row, "image": "images\\" + get_name(row["image_id"])} for row in ROWS])
    out = zsvqa_hf.prepare(table, tmp_path / "out")
    assert read_image_paths(out) == {i: str(tmp_path / "images" / get_name(i)) for i in IDS}
    moved = (tmp_path / "images").rename(tmp_path / "moved")
    assert read_image_paths(zsvqa_hf.prepare(out, out, images=moved)) == {i: str(moved / get_name(i)) for i in IDS}


def test_embedded_images_are_stored_once(tmp_path):
    def encode_image(row):
        Image.new("RGB", (8, 8), (row["image_id"], 0, 0)).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    rows = [
        {"image": encode_image(row), "question": row["question"], "answer": str(row["image_id"] % 2)} for row in ROWS
    ]
    out = zsvqa_hf.prepare(datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()), tmp_path / "out")
    assert len(set(read_image_paths(out).values())) == 60
    assert all(str(open_rgb(row["image"]["path"]).getpixel((0, 0))[0] % 2) == row["answer"] for row in read_rows(out))


def write_table_with_names(tmp_path, get_name):
    rows = [{"image": get_name(row["image_id"]), "question": row["question"], "answer": row["answer"]} for row in ROWS]
    return write_csv(tmp_path / "t.csv", rows)


def test_missing_image_does_not_match_base_name_in_other_directory(tmp_path):
    def get_name(image_id):
        return f"{('train', 'val')[image_id % 2]}/{image_id // 2}.png"

    images = tmp_path / "images"
    for image_id in IDS:
        write_image(images / get_name(image_id))
    out = zsvqa_hf.prepare(
        write_table_with_names(tmp_path, get_name), tmp_path / "out", images=[images / "train", images / "val"]
    )
    assert read_image_paths(out) == {get_name(i): str(images / get_name(i)) for i in IDS}
    (images / "val/3.png").unlink()
    with pytest.raises(zsvqa_hf.ZsvqaError, match=r"missing: 1 \(val/3.png\)"):
        zsvqa_hf.prepare(out, out, images=images)


def test_coco_lookup_ignores_masks_empty_files_and_bare_numbers(tmp_path, coco):
    write_image(coco / "annotations/000000000001.png")
    write_image(coco / "a/2.jpg")
    (coco / "a/COCO_train2014_000000000003.jpg").touch()
    out = zsvqa_hf.prepare(write_tdiuc(tmp_path / "s", ROWS), tmp_path / "out", images=[coco / "a", coco])
    assert read_image_paths(out) == {i: str(coco / get_coco_name(i)) for i in IDS}
    with pytest.raises(zsvqa_hf.ZsvqaError, match="Image '2' could be any of"):
        zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", ROWS), tmp_path / "table", images=coco)


def test_each_image_file_has_one_id(tmp_path):
    for image_id in IDS:
        write_image(tmp_path / f"images/{image_id}.png")
    rows = [{**row, "image_id": row["question_id"], "image": f"{row['image_id']}.png"} for row in ROWS]
    assert len(read_image_paths(zsvqa_hf.prepare(write_csv(tmp_path / "ids.csv", rows), tmp_path / "out"))) == 60
    twice = write_table_with_names(tmp_path, lambda i: "images/2.png" if i == 1 else f"{i}.png")
    assert len(read_image_paths(zsvqa_hf.prepare(twice, tmp_path / "b"))) == 59


def test_image_ids_omit_redundant_directories(tmp_path):
    out = zsvqa_hf.prepare(
        write_table_with_names(tmp_path, lambda i: f"/{'ab'[i % 2]}/private/{i}.png"), tmp_path / "out"
    )
    assert set(read_image_paths(out)) == {f"{i}.png" for i in IDS}


def test_high_bit_depth_and_transparent_images_keep_contrast(tmp_path, coco):
    for image_id, (mode, background, foreground) in {
        1: ("I;16", 1000, 52_000),
        2: ("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)),
    }.items():
        image = Image.new(mode, (4, 4), background)
        image.putpixel((0, 0), foreground)
        image.save(coco / get_coco_name(image_id), "PNG")
    rows = zsvqa_hf.load(write_tdiuc(tmp_path / "source", ROWS), split="train", images=coco)
    assert [row["image"].convert("L").getextrema() for row in rows.select([0, 1])] == [(4, 255), (0, 255)]


def test_second_directory_decodes_only_new_and_unusable_images(tmp_path, coco, monkeypatch):
    source, decoded, decode = write_tdiuc(tmp_path / "source", ROWS), [], Image.open
    (coco / get_coco_name(1)).write_bytes((coco / get_coco_name(1)).read_bytes()[:40])
    Image.new("RGBA", (4, 4)).save(coco / get_coco_name(2), "PNG")
    zsvqa_hf.prepare(source, tmp_path / "first", images=coco, skip_bad_images=True)
    Image.new("RGB", (41, 43), "teal").save(coco / get_coco_name(3))
    monkeypatch.setattr(Image, "open", lambda path, **options: decoded.append(path) or decode(path, **options))
    second = zsvqa_hf.prepare(source, tmp_path / "second", images=coco, skip_bad_images=True, seed=1)
    assert set(decoded) == {str(coco / get_coco_name(image_id)) for image_id in (1, 3)}
    assert 1 not in read_image_paths(second) and read_image_paths(second)[2] == read_image_paths(tmp_path / "first")[2]


@pytest.mark.parametrize("exported", [False, True])
def test_dataset_copy_is_rewritten_only_when_original_changes(tmp_path, coco, exported):
    def prepare_copy(seed):
        original = zsvqa_hf.prepare(source, tmp_path / "original", images=coco, seed=seed)
        if exported:
            shutil.rmtree(tmp_path / "export", ignore_errors=True)
            original = zsvqa_hf.export(original, tmp_path / "export", with_images=True)
        copy = zsvqa_hf.prepare(original, tmp_path / "copy")
        assert read_fingerprints(copy) == read_fingerprints(tmp_path / "original")
        return (copy / "manifest.json").stat().st_mtime_ns

    source = write_tdiuc(tmp_path / "source", ROWS)
    assert prepare_copy(0) == prepare_copy(0) != prepare_copy(1)


def test_prepare_reuses_stored_image_options(zsvqa, tmp_path, coco):
    source, out = write_tdiuc(tmp_path / "source", ROWS), tmp_path / "out"
    shutil.copytree(coco, source / "Images")
    zsvqa_hf.prepare(source, out, images=coco)
    write_tdiuc(source, [{**ROWS[0], "answer": "corrected"}, *ROWS[1:]])
    assert read_image_paths(zsvqa_hf.prepare(source, out))[1] == str(coco / get_coco_name(1))
    assert zsvqa("export", out, tmp_path / "hub").code == 0
    assert str(coco) not in (tmp_path / "hub/split_manifest.json").read_text()

    (coco / get_coco_name(1)).write_bytes(b"")
    assert "have changed or gone" in zsvqa("export", out, tmp_path / "more", "--with-images").err
    zsvqa_hf.prepare(out, out, skip_bad_images=True)
    assert read_fingerprints(zsvqa_hf.prepare(out, tmp_path / "copy")) == read_fingerprints(out)
    standard = json.loads(zsvqa("audit", out, "--json").out)["configs"]["standard"]
    assert sum(split["questions"] for split in standard["splits"].values()) == len(ROWS) - 5


def test_single_source_image_does_not_attach_images(tmp_path):
    write_image(write_tdiuc(tmp_path / "source", ROWS) / get_coco_name(1))
    assert not read_manifest(zsvqa_hf.prepare(tmp_path / "source", tmp_path / "out"))["has_images"]


def read_images_by_split(directory, config):
    """Return the contents of the image files in each split."""
    files = list_split_files(directory, config).values()
    return [{Path(cell["path"]).read_bytes() for cell in pq.read_table(path)["image"].to_pylist()} for path in files]


def copy_images(coco):
    for image_id in range(1, 21):
        shutil.copyfile(coco / get_coco_name(image_id), coco / get_coco_name(image_id + 40))


UNSPLIT = [{name: value for name, value in row.items() if name != "split"} for row in make_rows(600, images=60)]


def test_identical_files_are_merged(tmp_path, coco):
    copy_images(coco)
    table = write_csv(tmp_path / "t.csv", UNSPLIT)
    out = zsvqa_hf.prepare(table, tmp_path / "out", images=coco)
    assert len(read_rows(out)) == len(UNSPLIT) and set(read_image_paths(out)) == set(range(1, 41))
    for config in read_fingerprints(out):
        train, *others = read_images_by_split(out, config)
        assert not train & set().union(*others)
    check_invariants(out)

    write_image(coco / get_coco_name(41))  # no longer a copy
    with pytest.raises(zsvqa_hf.ZsvqaError, match="which they no longer are"):
        zsvqa_hf.prepare(out)
    assert read_image_paths(zsvqa_hf.prepare(table, out))[41] == str(coco / get_coco_name(41))


def test_duplicates_attached_later_exclude_training_rows_and_keep_test_rows(zsvqa, tmp_path, coco):
    out = zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", UNSPLIT), tmp_path / "out", images=coco)
    prepared, full_fingerprints = zsvqa_hf.Prepared.open(out), read_fingerprints(out)
    reported = {
        name: prepared.read(name, prepared.get_reported_split(name), ["question_id"]) for name in full_fingerprints
    }
    copy_images(coco)
    assert "BROKEN zero_shot: No image has a copy" in zsvqa("audit", out).out

    prepared = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(out))
    assert len(full_fingerprints) == 5 and zsvqa("audit", out).code == 0
    for name, rows in reported.items():
        train, *others = read_images_by_split(out, name)
        assert not train & set().union(*others)
        assert prepared.read(name, prepared.get_reported_split(name), ["question_id"]) == rows
        assert any("has a copy" in note for note in prepared.notes(name))
    seen, unseen = (prepared.read(name, "train")["question_type"].sort() for name in ("paired_seen", "paired_unseen"))
    assert seen == unseen

    reimported = zsvqa_hf.prepare(zsvqa_hf.export(out, tmp_path / "hub"), tmp_path / "imported")
    assert read_fingerprints(reimported) == read_fingerprints(out) and zsvqa_hf.audit(tmp_path / "hub")["holds"]
    for image_id in IDS:
        write_image(coco / get_coco_name(image_id))
    assert read_fingerprints(zsvqa_hf.prepare(out)) == full_fingerprints


@pytest.mark.parametrize("attach_later", [False, True])
def test_source_split_with_shared_images_is_kept_with_warning(tmp_path, coco, attach_later):
    shutil.copyfile(coco / get_coco_name(1), coco / get_coco_name(3))
    source, out = write_tdiuc(tmp_path / "source", ROWS), tmp_path / "out"
    if attach_later:
        assert not zsvqa_hf.Prepared.open(zsvqa_hf.prepare(source, out)).notes("standard")
    prepared = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(source, out, images=coco))
    assert prepared.get_config("standard").rows == {"train": 200, "validation": 100}
    assert "shares images: 1 of validation" in prepared.notes("standard")[0] and zsvqa_hf.audit(out)["holds"]


@pytest.mark.parametrize("same_questions", [False, True])
def test_new_source_does_not_reuse_stored_images(tmp_path, same_questions):
    for seed, animal in enumerate(("cats", "dogs")):
        for image_id in IDS:
            write_image(tmp_path / animal / f"images/{image_id}.png", ("red", "blue")[seed])
        write_csv(tmp_path / animal / "questions.csv", make_rows(seed=seed * (not same_questions), images=60))
    zsvqa_hf.prepare(tmp_path / "cats/questions.csv", tmp_path / "out", images=tmp_path / "cats/images")
    out = zsvqa_hf.prepare(tmp_path / "dogs/questions.csv", tmp_path / "out")
    assert read_image_paths(out) == {i: str(tmp_path / f"dogs/images/{i}.png") for i in IDS}


def test_modified_original_invalidates_converted_copy(zsvqa, tmp_path, coco):
    Image.new("RGBA", (4, 4), (255, 0, 0, 254)).save(coco / get_coco_name(1), "PNG")
    out = zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", ROWS), tmp_path / "out", images=coco)
    Image.new("RGBA", (4, 4), (0, 0, 255, 254)).save(coco / get_coco_name(1), "PNG")
    blue = (1, 1, 255)
    assert open_rgb(zsvqa_hf.Prepared.open(out).image_paths()[1]).getpixel((0, 0)) == blue
    assert zsvqa_hf.load(out, split="train")[0]["image"].getpixel((0, 0)) == blue
    assert "have changed or gone" in zsvqa("export", out, tmp_path / "hub", "--with-images").err
    assert Image.open(read_image_paths(zsvqa_hf.prepare(out))[1]).getpixel((0, 0)) == blue


def test_embedded_images_persist_after_cache_deletion_and_directory_move(tmp_path, coco, monkeypatch):
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "cache"))
    contents = {image_id: (coco / get_coco_name(image_id)).read_bytes() for image_id in IDS}
    frame = pandas.DataFrame([{**row, "image": {"bytes": contents[row["image_id"]]}} for row in ROWS])
    copy = zsvqa_hf.prepare(zsvqa_hf.prepare(frame, tmp_path / "out"), tmp_path / "copy")
    for directory in (tmp_path / "cache", tmp_path / "out"):
        shutil.rmtree(directory)
    assert {i: Path(path).read_bytes() for i, path in read_image_paths(copy).items()} == contents

    moved = copy.rename(tmp_path / "moved")
    assert {i: Path(path).read_bytes() for i, path in zsvqa_hf.Prepared.open(moved).image_paths().items()} == contents
    assert zsvqa_hf.load(moved, split="train")[0]["image"].size == (16, 12)
    assert {i: Path(path).read_bytes() for i, path in read_image_paths(zsvqa_hf.prepare(moved)).items()} == contents
