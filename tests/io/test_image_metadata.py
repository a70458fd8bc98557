"""`strip_metadata` keeps the pixels and nothing else."""

import io
import zlib

import pytest
from PIL import Image

from zsvqa_hf.io.image_metadata import strip_metadata
from zsvqa_hf.io.images import find_image_errors, open_rgb

SECRET = b"secret-value"
IMAGE = Image.effect_mandelbrot((64, 40), (-2, -1, 1, 1), 50).convert("RGB")


def insert_private_block(content, image_format):
    if image_format == "JPEG":  # JUMBF, a reserved extension marker, and bytes between segments
        segment = (len(SECRET) + 2).to_bytes(2) + SECRET
        return content[:2] + b"\xff\xeb" + segment + SECRET + b"\xff\xe5" + segment + content[2:]
    if image_format == "PNG":
        chunk = len(SECRET).to_bytes(4) + b"caBX" + SECRET + zlib.crc32(b"caBX" + SECRET).to_bytes(4)
        return content[:33] + chunk + content[33:]
    if image_format == "WEBP":
        body = content[8:] + b"C2PA" + len(SECRET).to_bytes(4, "little") + SECRET
        return b"RIFF" + len(body).to_bytes(4, "little") + body
    return content


@pytest.mark.parametrize("options", [{}, {"xmp": SECRET, "comment": SECRET, "progressive": True, "lossless": True}])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_strip_metadata_drops_unknown_blocks_and_trailing_data(tmp_path, image_format, options):
    IMAGE.copy().save(buffer := io.BytesIO(), image_format, **options)
    (path := tmp_path / "image").write_bytes(insert_private_block(buffer.getvalue(), image_format) + SECRET)
    content = strip_metadata(str(path))
    assert SECRET not in content
    assert Image.open(io.BytesIO(content)).format == (image_format if image_format in ("JPEG", "WEBP") else "PNG")
    assert open_rgb(io.BytesIO(content)).tobytes() == open_rgb(path).tobytes()
    assert find_image_errors([str(path)]) == {}
    assert min(open_rgb(path, min_size=16).size) >= 16
