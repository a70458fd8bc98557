"""Decoding of each common format, and the pixel limit."""

import io
import warnings
import zlib

import pytest
from PIL import Image

from zsvqa_hf.io.images import MAX_IMAGE_PIXELS, find_image_errors, open_image, open_rgb


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_decoded_image_is_usable_after_its_info_is_cleared(tmp_path, image_format):
    Image.new("RGB", (64, 40), "white").save(path := tmp_path / "image", image_format)
    image = open_rgb(path)
    image.info.clear()
    image.save(buffer := io.BytesIO(), "PNG")
    assert Image.open(buffer).size == (64, 40) and min(image.getpixel((0, 0))) > 250


def write_png_header(path, width, height):
    Image.new("1", (1, 1)).save(path, "PNG")
    content = path.read_bytes()
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + content[24:29]
    path.write_bytes(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])
    return str(path)


def test_image_above_pixel_limit_is_too_large_and_one_below_gives_no_warning(tmp_path):
    path = write_png_header(tmp_path / "above.png", MAX_IMAGE_PIXELS // 10_000 + 1, 10_000)
    assert find_image_errors([path]) == {path: "too large"}
    with warnings.catch_warnings(action="error"), open_image(write_png_header(tmp_path / "a", 12_000, 10_000)) as image:
        assert image.size == (12_000, 10_000)
