"""COCO, Visual Genome and TDIUC all number their images from 1. Each id must resolve within its collection."""

from pathlib import Path

import pytest
from support.corpora import make_rows, write_tdiuc, write_zip

from zsvqa_hf.sources.images import find_images

IDS = dict.fromkeys([1, 80_000_001, 90_000_001])


def find_image_contents(*roots, ids=IDS, **options):
    return {image_id: Path(path).read_text() for image_id, path in find_images(ids, roots, "tdiuc", **options).items()}


def write_file(directory, name, content):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(content)
    return directory


@pytest.mark.parametrize("name", ["1.jpg", "0000001.jpg", "80000001.jpg"])
def test_extra_image_is_found_only_inside_tdiuc_and_only_for_its_id(tmp_path, name):
    tdiuc = write_file(write_tdiuc(tmp_path / "TDIUC", make_rows(6)), f"Images/extra/{name}", "extra")
    archive = write_zip(tmp_path / "TDIUC.zip", tdiuc, "TDIUC/")
    for root in (tdiuc, archive, tdiuc / "Images"):
        assert find_image_contents(root) == find_image_contents(root, in_source=True) == {80_000_001: "extra"}
    assert find_image_contents(archive, ids=dict.fromkeys([1, 80_000_001])) == {80_000_001: "extra"}
    assert find_image_contents(write_file(tmp_path / "others", "1.jpg", "genome")) == {90_000_001: "genome"}
    write_file(tdiuc, "Images/VG_100K/1.jpg", "genome")
    assert find_image_contents(tdiuc) == {80_000_001: "extra", 90_000_001: "genome"}
