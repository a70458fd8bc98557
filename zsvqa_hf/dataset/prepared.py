"""Reading a prepared directory or an export, with pyarrow alone."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zsvqa_hf.dataset import migrations
from zsvqa_hf.dataset.layout import (
    BUNDLED_IMAGES,
    EXPORT_IMAGE_NAMES,
    EXPORT_IMAGES,
    EXPORT_MANIFEST_NAME,
    IMAGES_NAME,
    MANIFEST_NAME,
    build_image_table,
    compute_fingerprint,
    find_outdated_copies,
    get_skipped_path,
    hash_row_groups,
)
from zsvqa_hf.dataset.manifest import FORMAT_VERSION, ConfigRecord, Manifest, is_fold
from zsvqa_hf.errors import ZsvqaError, describe_cause
from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.files import StrPath, get_cache_directory, to_path, write_bytes
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import decode_json, read_versioned
from zsvqa_hf.result_warnings import ResultWarning
from zsvqa_hf.sources import is_local
from zsvqa_hf.sources.answers import ReferenceType
from zsvqa_hf.splits import CONFIGS, DEFAULT_FOLD_COUNT, STANDARD, get_conditions, get_unseen_config
from zsvqa_hf.splits.config import HeldOutWord
from zsvqa_hf.splits.family import SplitParameters
from zsvqa_hf.splits.locations import locate_held_out_words

_REBUILD = "Build it with `zsvqa prepare SOURCE OUT`."
_COPY_AGAIN = "Copy or download the export again."


@dataclass(frozen=True)
class Prepared:
    """A directory that `prepare` or `export` wrote.

    Every split has the columns `question_id` and `image_id` (each int64, or string where the source's ids are not
    numbers), `question`, `question_type`, `answer`, `question_words` and `answer_words`. Several references add
    `answers`, and a config that holds words out adds `held_out_words`. Outside an export there is also `image`, a
    struct whose `path` is absolute; it is null until images are attached.
    """

    root: Path
    manifest: Manifest
    is_export: bool = False

    @classmethod
    def open(cls, root: "StrPath | Prepared") -> "Prepared":
        """Read the manifest of a prepared dataset or an export.

        Args:
            root: The directory. A `Prepared` is returned unchanged.

        Returns:
            The dataset. Rows are read on demand.

        Raises:
            ZsvqaError: The manifest is missing, damaged or in a newer format.
        """
        if isinstance(root, Prepared):
            return root
        root = to_path(root)
        is_export = not (root / MANIFEST_NAME).is_file()
        path = root / (EXPORT_MANIFEST_NAME if is_export else MANIFEST_NAME)
        if not path.is_file():
            raise ZsvqaError(f"{root} is not a prepared dataset or an export: it has no {MANIFEST_NAME}. {_REBUILD}")
        hint = _COPY_AGAIN if is_export else _REBUILD
        manifest = read_versioned(path, Manifest, max_version=FORMAT_VERSION, hint=hint)
        if STANDARD not in manifest.configs:
            raise ZsvqaError(f"{path} has no config {STANDARD}. {hint}")
        if is_export:
            manifest = msgspec.structs.replace(manifest, data_dir="", has_images=(root / EXPORT_IMAGES).is_dir())
        return cls(root, migrations.add_exclusion_reasons(manifest, is_export=is_export), is_export)

    @property
    def configs(self) -> list[str]:
        return list(self.manifest.configs)

    @property
    def reference_column(self) -> str:
        """The column to score against: "answers" where a row has several references, else "answer"."""
        return "answers" if self.manifest.several_references else "answer"

    @cached_property
    def reference_type(self) -> ReferenceType:
        """What each row's references are: a "single" answer, annotators' "votes" or accepted "alternatives"."""
        return migrations.read_reference_type(self)

    def list_family_configs(self, family: str) -> list[str]:
        """List the configs of a split family.

        Args:
            family: "paired" or "word_fold".

        Returns:
            The configs in the order of their conditions, or an empty list if the dataset lacks any of them.
        """
        names = list(get_conditions(family, SplitParameters(fold_count=self.manifest.settings.fold_count)).values())
        return names if set(names) <= set(self.configs) else []

    def get_config(self, name: str) -> ConfigRecord:
        if name in self.manifest.unavailable:
            raise ZsvqaError(f"{self.root} has no config {name}. {self.manifest.unavailable[name]}")
        if name in self.manifest.configs:
            return self.manifest.configs[name]
        settings, paths = self.manifest.settings, f"{self.root}{' OUT' if self.is_export else ''}"
        if name in settings.list_configs():
            raise ZsvqaError(f"{self.root} is older than the config {name}. Add it with `zsvqa prepare {paths}`.")
        if is_fold(name) and not settings.fold_count:
            command = f"zsvqa prepare --folds {DEFAULT_FOLD_COUNT} {paths}"
            raise ZsvqaError(f"{self.root} has no word folds. Add them with `{command}`.")
        raise ZsvqaError(f"{self.root} has no config {name!r}. Choose from {', '.join(self.configs)}.")

    def get_reported_split(self, config: str) -> str:
        self.get_config(config)
        return CONFIGS[config].splits[-1]

    def get_split_path(self, config: str, split: str) -> Path:
        if split not in self.get_config(config).rows:
            raise ZsvqaError(f"{config} has no split {split!r}. Choose from {', '.join(CONFIGS[config].splits)}.")
        return self.root / self.manifest.data_dir / config / f"{split}.parquet"

    def read(self, config: str, split: str, columns: Sequence[str] | None = None) -> pa.Table:
        """Read the rows of a split.

        Args:
            config: The config's name.
            split: The split's name. "validation+test" concatenates two splits.
            columns: The columns to read. Default: all.

        Returns:
            The rows of each split, sorted by question id.

        Raises:
            ZsvqaError: The config or split does not exist, or a file is missing or damaged.
        """
        parts = dict.fromkeys(split.split("+"))
        return pa.concat_tables(self._read_file(self.get_split_path(config, part), columns) for part in parts)

    def read_skipped(self, config: str, split: str, columns: Sequence[str] | None = None) -> pa.Table | None:
        """Read the rows that were excluded from a split, or return None if there are none."""
        if split not in self.get_config(config).skipped_rows:
            return None
        return self._read_file(get_skipped_path(self.get_split_path(config, split)), columns)

    def read_full_split(self, config: str, split: str, columns: Sequence[str] | None = None) -> pa.Table:
        """Read a split's rows, followed by its excluded rows."""
        rows, skipped = self.read(config, split, columns), self.read_skipped(config, split, columns)
        return rows if skipped is None else pa.concat_tables([rows, skipped])

    def word_places(self, config: str, split: str) -> np.ndarray:
        """Locate the held-out word in each row of a split.

        Args:
            config: The config's name.
            split: The split's name.

        Returns:
            "answer", "question" or "control" for each row of `read(config, split)`.

        Raises:
            ZsvqaError: The config or split does not exist, or a file is missing or damaged.
        """
        if CONFIGS[config].holds_out == "nothing":
            return np.full(len(self.read(config, split, ["question_id"])), "control")
        columns = ["held_out_words", "question_words", "answer_words", self.reference_column]
        training = self.read(get_unseen_config(config), "train", [self.reference_column])[0]
        return locate_held_out_words(self.read(config, split, columns), training)

    def held_out_words(self, config: str) -> dict[str, HeldOutWord]:
        """List the words that a config holds out.

        Args:
            config: The config's name.

        Returns:
            For each word, its `part_of_speech` and whether it is `in_training`. In folds and pairs, also its
            `concept` and `training_frequency`, which are None in a dataset of an earlier release.

        Raises:
            ZsvqaError: The config does not exist.
        """
        return migrations.read_held_out_words(self, config)

    def notes(self, config: str) -> list[str]:
        """List the warnings that apply to every result on a config.

        Args:
            config: The config's name.

        Returns:
            The messages, such as the number of excluded rows.

        Raises:
            ZsvqaError: The config does not exist.
        """
        return list(map(str, self.list_warnings(config)))

    def list_warnings(self, config: str) -> list[ResultWarning]:
        """Return the warnings that apply to every result on `config`."""
        return migrations.add_split_counts(self, config).list_warnings(config)

    def read_images(self) -> pa.Table:
        """Read one row per image, sorted by `image_id`.

        `name` is the source's file name, `path` the file to load, and `original` the user's file where `path` is a
        converted copy. `digest` is of the user's file. No row uses an image that was `merged_into` an equal one.
        Near-duplicates share a `group`, which is the highest of their ids, or null if they were not compared.
        """
        images = self._read_exported_images() if self.is_export else self._read_file(self.data / IMAGES_NAME)
        if (
            self.manifest.base_directory
            and (current_directory := str(self.root.resolve())) != self.manifest.base_directory
        ):
            for name in ("path", "original"):
                moved = pc.replace_substring(
                    images[name],
                    *(str(Path(base, BUNDLED_IMAGES)) for base in (self.manifest.base_directory, current_directory)),
                )
                images = images.set_column(images.column_names.index(name), name, moved)
        return build_image_table(images["image_id"], **dict(zip(images.column_names, images.columns, strict=True)))

    def image_paths(self) -> dict[int | str, str]:
        """Locate the image files. An export's images are unpacked into the cache.

        Returns:
            The path for each `image_id`.

        Raises:
            ZsvqaError: No images are attached, or an export's image files are incomplete.
        """
        if not self.manifest.has_images:
            hint = "preparing it into a new directory" if self.is_export else "preparing it again"
            raise ZsvqaError(f"{self.root} has no images. Attach them by {hint} with `images=`.")
        images = self.read_images()
        attached = images.select(["image_id", "path"]).drop_null().to_pydict()
        return dict(zip(attached["image_id"], attached["path"], strict=True)) | find_outdated_copies(images)

    @property
    def data(self) -> Path:
        return self.root / self.manifest.data_dir

    def has_files_as_written(self) -> bool:
        written = self.manifest.files
        digests = hash_files([str(self.data.absolute() / name) for name in written])
        return bool(written) and [(content or b"").hex() for content in digests] == list(written.values())

    def check_intact(self) -> None:
        """Raise `ZsvqaError` if stored rows are missing or were modified."""
        if self.has_files_as_written():
            return
        self.read_images()
        for config, record in self.manifest.configs.items():
            digests = {split: hash_row_groups(self.read(config, split)) for split in record.rows}
            if compute_fingerprint(digests) != record.fingerprint:
                hint = _COPY_AGAIN if self.is_export else "Prepare its source again."
                raise ZsvqaError(f"The rows of {config} in {self.root} have been changed. {hint}")
            for split in record.rows:
                self.read_skipped(config, split, ["question_id"])

    def _read_exported_images(self) -> pa.Table:
        parts = [self.read_full_split(STANDARD, split, ["image_id"]) for split in self.get_config(STANDARD).rows]
        images = pa.table({"image_id": pa.concat_tables(parts)["image_id"].unique().sort()})
        if (self.root / EXPORT_IMAGE_NAMES).is_file():
            images = self._read_file(self.root / EXPORT_IMAGE_NAMES)
        paths = self._unpack_images() if self.manifest.has_images else {}
        return images.append_column("path", pa.array(map(paths.get, images["image_id"].to_pylist()), pa.string()))

    def _unpack_images(self) -> dict[int | str, str]:
        """Unpack an export's images into the cache, once per file."""
        files = sorted((self.root / EXPORT_IMAGES).glob("[0-9]*-of-*.parquet"))
        if not files or not files[0].stem.endswith(f"-of-{len(files):05d}"):
            raise ZsvqaError(f"{self.root / EXPORT_IMAGES} lacks some of its files. {_COPY_AGAIN}")
        paths: dict[int | str, str] = {}
        contents = hash_files([str(file.absolute()) for file in files])
        for file, content in zip(show_progress(files, label="Unpacking images"), contents, strict=True):
            ids = self._read_file(file, ["image_id"])["image_id"].to_pylist()
            base_directory = get_cache_directory("images", "exported", (content or b"").hex())
            targets = [base_directory / str(number) for number in range(len(ids))]
            if not all(map(Path.exists, targets)):
                for target, image in zip(targets, self._iter_embedded_images(file), strict=True):
                    write_bytes(target, image, sync=False)
            paths.update(zip(ids, map(str, targets), strict=True))
        return paths

    def _iter_embedded_images(self, file: Path) -> Iterator[bytes]:
        with self._wrap_read_errors(file):
            for group in pq.ParquetFile(file).iter_batches(100, columns=["image"]):
                yield from group[0].field("bytes").to_pylist()

    def _read_file(self, path: Path, columns: Sequence[str] | None = None) -> pa.Table:
        with self._wrap_read_errors(path):
            return pq.ParquetFile(path).read(columns)

    @contextmanager
    def _wrap_read_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            hint = _COPY_AGAIN if self.is_export else _REBUILD
            raise ZsvqaError(f"{path} is missing or damaged ({describe_cause(error)}). {hint}") from None


class _Signature(msgspec.Struct):
    format_version: int
    versions: dict[str, str]


def has_zsvqa_manifest(directory: Path) -> bool:
    """Whether zsvqa-hf wrote the manifest, in any format. A copied directory may lack its marker file."""
    try:
        return (
            "zsvqa-hf"
            in decode_json((directory / MANIFEST_NAME).read_bytes(), _Signature, origin=directory, hint="").versions
        )
    except (OSError, ZsvqaError):
        return False


def is_prepared(source: Any) -> bool:
    """Whether a source is a prepared directory or an export."""
    # pathlib would raise for a string that is not a valid path.
    if not (is_local(source) and os.path.isdir(directory := to_path(source))):  # noqa: PTH112
        return False
    if (directory / ".zsvqa-dataset").exists():
        return (directory / MANIFEST_NAME).is_file()
    return has_zsvqa_manifest(directory) or (
        (directory / EXPORT_MANIFEST_NAME).is_file() and (directory / STANDARD).is_dir()
    )
