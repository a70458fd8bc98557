"""Reduce an image file to an allow-list of its parts before it is published or sent to a server."""

import io
import re
from pathlib import Path

from PIL import ExifTags, Image

from zsvqa_hf.io.images import is_directly_convertible, open_image, open_rgb

_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")  # a segment start or the end of the image
_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
# Frame headers, coding tables and scan headers. 0xC8 is reserved for extensions.
_JPEG_CODING_MARKERS = frozenset([*range(0xC0, 0xD0), *range(0xDA, 0xE0)]) - {0xC8}
_PNG_CHUNKS = frozenset(b"IHDR PLTE IDAT tRNS gAMA cHRM sRGB iCCP cICP sBIT".split())
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_WEBP_CHUNKS = frozenset([b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ICCP"])
_WEBP_ICC_AND_ALPHA_FLAGS = 0x30


def strip_metadata(path: str | Path) -> bytes:
    """Return an image file with only its pixels and the data needed to render them.

    Args:
        path: An image in any format that Pillow decodes.

    Returns:
        A JPEG, PNG or WebP file. These formats keep their compressed pixel data. Any other format, and a PNG or WebP
        image that is rotated, transparent or 16-bit, becomes a PNG of the pixels that `open_rgb` returns.

    Raises:
        ZsvqaError: If the file is missing, too large or not an image.
    """
    with open_image(path) as image:
        if image.format in ("JPEG", "MPO"):
            return _filter_jpeg_segments(Path(path).read_bytes(), _read_orientation(image))
        if image.format in ("PNG", "WEBP") and not getattr(image, "is_animated", False):
            image.load()  # a PNG's orientation may follow its pixel data
            if _read_orientation(image) not in range(2, 9) and is_directly_convertible(image):
                filter_chunks = _filter_png_chunks if image.format == "PNG" else _filter_webp_chunks
                if content := filter_chunks(Path(path).read_bytes()):
                    return content
    rgb_image = open_rgb(path)
    Image.frombytes("RGB", rgb_image.size, rgb_image.tobytes()).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # corrupt EXIF data raises many exception types
        return 1


def _filter_jpeg_segments(content: bytes, orientation: int) -> bytes:
    """Keep only the segments needed to render the first image, and its EXIF `orientation`."""
    parts, offset, marker_code = [content[:2]], 2, 0
    if orientation in range(2, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        parts.append(_encode_jpeg_segment(0xE1, exif.tobytes()))
    while True:
        marker = _JPEG_MARKER.search(content, offset)
        if marker_code == _START_OF_SCAN:
            parts.append(content[offset : marker.start() if marker else None])  # entropy-coded data
        if not marker or (marker_code := marker[1][0]) == _END_OF_IMAGE:
            return b"".join([*parts, b"\xff\xd9"])
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        if payload := _filter_jpeg_payload(marker_code, content[marker.end() + 2 : offset]):
            parts.append(_encode_jpeg_segment(marker_code, payload))


def _filter_jpeg_payload(marker_code: int, payload: bytes) -> bytes:
    """Return the part of a segment's payload that affects rendering, which may be empty."""
    if marker_code == 0xE0 and payload.startswith(b"JFIF\0"):
        return payload[:12] + b"\0\0"  # a thumbnail of 0 by 0 pixels
    if marker_code == 0xEE and payload.startswith(b"Adobe"):
        return payload[:12]  # ends with the color transform
    is_color_profile = marker_code == 0xE2 and payload.startswith(b"ICC_PROFILE\0")
    return payload if is_color_profile or marker_code in _JPEG_CODING_MARKERS else b""


def _encode_jpeg_segment(marker_code: int, payload: bytes) -> bytes:
    return bytes([0xFF, marker_code]) + (len(payload) + 2).to_bytes(2) + payload


def _filter_png_chunks(content: bytes) -> bytes:
    parts, offset = [content[:8]], 8
    while (chunk_type := content[offset + 4 : offset + 8]) not in (b"IEND", b""):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        if chunk_type in _PNG_CHUNKS:
            parts.append(content[offset:end])
        offset = end
    return b"".join([*parts, _PNG_END])


def _filter_webp_chunks(content: bytes) -> bytes | None:
    """Return the filtered file, or None if its pixels are in an animation frame."""
    parts, offset = [b"WEBP"], 12
    while chunk_type := content[offset : offset + 4]:
        size = int.from_bytes(content[offset + 4 : offset + 8], "little")
        chunk = bytearray(content[offset : (offset := offset + 8 + size + size % 2)])
        if chunk_type == b"VP8X":
            chunk[8] &= _WEBP_ICC_AND_ALPHA_FLAGS
        if chunk_type in _WEBP_CHUNKS:
            parts.append(bytes(chunk))
        if chunk_type in (b"VP8 ", b"VP8L"):  # only metadata follows the bitstream
            return b"RIFF" + sum(map(len, parts)).to_bytes(4, "little") + b"".join(parts)
    return None
