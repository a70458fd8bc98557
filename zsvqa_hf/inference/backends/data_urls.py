"""Encoding an image file for a request to a server."""

import base64
import io

from PIL import Image

from zsvqa_hf.io.image_metadata import strip_metadata
from zsvqa_hf.io.images import open_image, open_rgb


def encode_image_file(path: str) -> str:
    """Return a data URL of the pixels that a local model would receive, without any metadata.

    Servers differ in the formats that they accept, and in their handling of EXIF orientation and transparency. So the
    result is always an upright RGB JPEG or PNG. A JPEG that already is upright and RGB is not compressed again.
    """
    with open_image(path) as original:
        is_jpeg, is_rgb = original.format in ("JPEG", "MPO"), original.mode == "RGB"
    if is_jpeg and is_rgb:
        content = strip_metadata(path)
        with Image.open(io.BytesIO(content)) as stripped:
            if not stripped.getexif():  # at most an orientation remains
                return _format_data_url(content, str(stripped.format))
    return encode_pixels(open_rgb(path), "JPEG" if is_jpeg else "PNG")


def encode_pixels(image: Image.Image, image_format: str = "PNG") -> str:
    """Return a data URL of an RGB image, without its `info`."""
    pixels, buffer = Image.frombytes("RGB", image.size, image.tobytes()), io.BytesIO()
    pixels.save(buffer, image_format, quality=95, subsampling=0, compress_level=1)
    return _format_data_url(buffer.getvalue(), image_format)


def _format_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(content).decode()}"
