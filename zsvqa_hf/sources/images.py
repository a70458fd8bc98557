"""Map image ids to their collections, and locate image files in directories and zip archives."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.files import get_cache_directory, write_atomically
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.ids import normalize_id
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.sources.archives import FileEntry, iter_entries
from zsvqa_hf.sources.embedded import is_image_table, iter_table_images

COCO = "COCO"
VISUAL_GENOME = "Visual Genome"
TDIUC_EXTRA = "TDIUC's own"
CUSTOM = "user-provided"

VISUAL_GENOME_OFFSET = 90_000_000
TDIUC_EXTRA_OFFSET = 80_000_000


def get_image_origin(image_id: int | str, source_format: str) -> str:
    """Return the name of the collection that contains an image, given the `Corpus.source_format` of its id.

    In TDIUC, an 8-digit id belongs to Visual Genome if it starts with 9, and to TDIUC itself if it starts with 8.
    """
    if source_format == "table" or isinstance(image_id, str):
        return CUSTOM
    return {8: TDIUC_EXTRA, 9: VISUAL_GENOME}.get(image_id // 10_000_000, COCO) if source_format == "tdiuc" else COCO


ImageId = int | str

MAX_IMAGE_BYTES = 200 * 10**6
IMAGE_SUFFIXES = {"jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif"}
_COCO_NAME = re.compile(r"coco_[a-z]+\d{4}_(\d{12})\.\w+|(\d{12})\.jpe?g")  # COCO's masks are PNGs with numeric names
_VISUAL_GENOME_DIRECTORY = re.compile(r"(?<![a-z])vg(?![a-z])|visual.?genome|^images2?\.zip$")
_TDIUC_MARKER_FILE = "Annotations/mscoco_val2014_annotations.json"


def find_images(
    names: Mapping[ImageId, str | None],
    roots: Sequence[Path],
    source_format: str,
    *,
    located_ids: Container[ImageId] = (),
    in_source: bool = False,
) -> dict[ImageId, str]:
    """Locate images under `roots`. Images in an archive or an image table are extracted into the cache.

    Args:
        names: The file name of each image id, or None to look the image up by its id.
        roots: The directories, zip archives and image tables to search.
        source_format: `Corpus.source_format`, which determines the collection of each id.
        located_ids: The ids to skip, because they are already located.
        in_source: Whether `roots` are the source's `image_roots`.

    Returns:
        The absolute path of each image that was found, by id.

    Raises:
        ZsvqaError: If a root does not exist, an archive is corrupt, or several files match one image.
    """
    if missing_roots := [root for root in roots if not root.exists()]:
        raise ZsvqaError(f"{missing_roots[0]} does not exist. Set `images=` to a directory or a zip archive of images.")
    requested_ids = [image_id for image_id in names if image_id not in located_ids]
    if not (requested_ids and roots):
        return {}
    paths = {}
    with ExitStack() as stack:
        roots = [root.absolute() for root in roots]
        entries = [entry for root in roots for entry in iter_entries(root, stack)]
        has_names = any(names.values()) or isinstance(requested_ids[0], str)
        if has_names or any(entry.name.rpartition(".")[2].lower() in IMAGE_SUFFIXES for entry in entries):
            tdiuc_directories = list(map(str, roots)) if in_source else _find_tdiuc_directories(roots, entries)
            index = _ImageIndex(entries, names, source_format, tdiuc_directories)
            for image_id in show_progress(requested_ids, label="Finding images"):
                name = names[image_id]
                if entry := index.find_by_name(name) if name else index.find_by_id(image_id):
                    paths[image_id] = str(_extract_to_cache(entry) if entry.archive else entry)
    for table in (Path(str(entry)) for entry in entries if entry.name.endswith(".parquet") and not entry.archive):
        missing = {normalize_id(image_id): image_id for image_id in requested_ids if image_id not in paths}
        if missing and is_image_table(table):
            paths |= {missing[image_id]: path for image_id, path in iter_table_images(table, missing)}
    return paths


def _find_tdiuc_directories(roots: Sequence[Path], entries: Iterable[FileEntry]) -> list[str]:
    """Return the copies of TDIUC, zipped or extracted, that contain or are contained in `roots`."""
    ancestors = [directory for root in roots for directory in (root, *root.parents) if directory.name == "Images"]
    directories = [str(directory) for directory in ancestors if (directory.parent / _TDIUC_MARKER_FILE).exists()]
    markers = [str(entry) for entry in entries if entry.name.endswith(_TDIUC_MARKER_FILE)]
    return directories + [marker.removesuffix(f"/{_TDIUC_MARKER_FILE}") for marker in markers]


def find_unique_suffix_depth(names: Iterable[str]) -> int:
    """Return the smallest number of trailing path components that distinguishes all distinct `names`."""
    paths = {tuple(name.split("/")) for name in names}
    return next(depth for depth in count(1) if len({path[-depth:] for path in paths}) == len(paths))


def find_named_images(names: Mapping[ImageId, str | None], base: Path) -> dict[ImageId, str]:
    """Return the absolute path, by id, of each image whose name resolves to a file relative to `base`."""
    paths = {image_id: base.absolute() / name for image_id, name in names.items() if name}
    return {image_id: str(path) for image_id, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113


class _ImageIndex:
    """Looks up files by name or image id. It returns no match rather than a file that may be a different image."""

    def __init__(
        self,
        entries: Iterable[FileEntry],
        names: Mapping[ImageId, str | None],
        source_format: str,
        tdiuc_directories: list[str],
    ) -> None:
        self.source_format = source_format
        self.tdiuc_directories = tdiuc_directories
        self.has_extras = any(get_image_origin(image_id, source_format) == TDIUC_EXTRA for image_id in names)
        self.has_visual_genome = any(get_image_origin(image_id, source_format) == VISUAL_GENOME for image_id in names)
        self.depth = find_unique_suffix_depth((name or str(image_id)).lower() for image_id, name in names.items())
        self.names: defaultdict[str, list[FileEntry]] = defaultdict(list)
        self.stems: defaultdict[str, list[FileEntry]] = defaultdict(list)
        self.coco: defaultdict[int, list[FileEntry]] = defaultdict(list)
        for entry in entries:
            basename = entry.basename.lower()
            self.names[basename].append(entry)
            stem, _, suffix = basename.rpartition(".")
            if suffix in IMAGE_SUFFIXES:
                self.stems[stem].append(entry)
                if match := _COCO_NAME.fullmatch(basename):
                    self.coco[int(match[1] or match[2])].append(entry)

    def find_by_id(self, image_id: ImageId) -> FileEntry | None:
        """Find an image within its collection: `123.jpg` is a different image in COCO, Visual Genome and TDIUC."""
        if isinstance(image_id, str):
            return self.find_by_name(image_id)
        origin, stem_matches = get_image_origin(image_id, self.source_format), self.stems.get(str(image_id), [])
        if origin == VISUAL_GENOME:
            stem_matches = stem_matches + [
                entry
                for entry in self.stems.get(str(image_id - VISUAL_GENOME_OFFSET), [])
                if not self._is_bundled_with_tdiuc(entry)
            ]
        coco = _select_nonempty(self.coco.get(image_id, []))
        if origin == CUSTOM:
            return _get_unique_entry([*stem_matches, coco] if coco else stem_matches, str(image_id))
        if origin == TDIUC_EXTRA and not (coco or stem_matches):
            number = str(image_id - TDIUC_EXTRA_OFFSET)
            stems = dict.fromkeys(number.zfill(width) for width in range(9))
            return _get_unique_entry(
                [entry for stem in stems for entry in self.stems.get(stem, []) if self._is_bundled_with_tdiuc(entry)],
                str(image_id),
            )
        if coco or origin != COCO:
            return coco or _select_nonempty(stem_matches)
        if self.coco or self.has_visual_genome:
            return None
        candidates = [
            entry
            for entry in stem_matches
            if "vg_100k" not in str(entry).lower() and not (self.has_extras and self._is_bundled_with_tdiuc(entry))
        ]
        return _get_unique_entry(candidates, str(image_id))

    def _is_bundled_with_tdiuc(self, entry: FileEntry) -> bool:
        """Return whether `entry` is in a copy of TDIUC and not in a Visual Genome subdirectory of it."""
        relative_paths = [
            str(entry).removeprefix(directory)
            for directory in self.tdiuc_directories
            if str(entry).startswith(f"{directory}/")
        ]
        return any(not any(map(_VISUAL_GENOME_DIRECTORY.search, path.lower().split("/"))) for path in relative_paths)

    def find_by_name(self, name: str) -> FileEntry | None:
        """Find the file that matches the most trailing components of `name`. The extension is optional.

        At least `self.depth` components must match, or all of them if `name` has fewer.
        """
        parts = name.lower().split("/")
        candidates = self.names.get(parts[-1]) or self.stems.get(parts[-1], [])
        for depth in range(2, len(parts) + 1):
            suffix_matches = [entry for entry in candidates if _split_path(entry)[-depth:-1] == parts[-depth:-1]]
            candidates = suffix_matches if suffix_matches or depth <= self.depth else candidates
        candidates = [entry for entry in candidates if entry.basename == name.rpartition("/")[2]] or candidates
        return _get_unique_entry([entry for entry in candidates if not entry.archive] or candidates, name)


def _split_path(entry: FileEntry) -> list[str]:
    return str(entry).lower().replace("\\", "/").split("/")


def _select_nonempty(copies: list[FileEntry]) -> FileEntry | None:
    """Return the first non-empty file among copies of the same image."""
    return copies[0] if len(copies) == 1 else max(copies, key=lambda entry: entry.size > 0, default=None)


def _get_unique_entry(candidates: list[FileEntry], name: str) -> FileEntry | None:
    if len(distinct := set(map(str, candidates))) > 1:
        raise ZsvqaError(
            f"Image {name!r} could be any of {format_examples(sorted(distinct))}. "
            "If they are different images, as when ids restart in each split, put each row's path in a column `image`, "
            "and remove the column `image_id`. Only if they are copies, set `images=` to a directory with one of them."
        )
    return candidates[0] if candidates else None


def _extract_to_cache(entry: FileEntry) -> Path:
    assert entry.archive
    info = entry.archive.getinfo(entry.name)
    # The file name is a hash, so a member cannot escape the cache directory, and a modified member gets a new path.
    key = hash_json(entry.name, info.CRC, info.file_size)
    path = get_cache_directory("images", "unpacked", key[:2]) / (
        key + re.sub(r"[^\w.]", "", Path(entry.basename).suffix)[:6]
    )
    if not path.exists() or path.stat().st_size != info.file_size:
        with write_atomically(path, sync=False) as partial_path:
            partial_path.write_bytes(entry.read(MAX_IMAGE_BYTES))
    return path
