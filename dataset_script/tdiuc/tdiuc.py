"""TDIUC with its zero-shot splits: a thin builder over `zsvqa_hf.prepare`.

On `datasets` 3.x, pass this directory to `load_dataset`. Later releases run no scripts; use the `Tdiuc` class there.
"""

from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

# `datasets` 3.x parses these imports line by line.
from zsvqa_hf.dataset.loading import SETTING_NAMES, prepare_in_cache
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.specs.dataset import DatasetSpec
from zsvqa_hf.splits import CONFIGS, DEFAULT_FOLD_COUNT, STANDARD, WORD_FOLD

VERSION = datasets.Version("1.0.0")
CONFIG_NAMES = [*CONFIGS, *(f"{WORD_FOLD}_{index}" for index in range(DEFAULT_FOLD_COUNT))]


class TdiucConfig(datasets.BuilderConfig):
    """`data_dir` is any source, and TDIUC is downloaded without one. The other options are those of `prepare`."""

    prepared: Prepared

    def __init__(self, **options: Any) -> None:
        for name in SETTING_NAMES:
            setattr(self, name, options.pop(name, None))
        super().__init__(**options)

    def create_config_id(self, config_kwargs: dict, custom_features: datasets.Features | None = None) -> str:
        """Name the cache after the prepared rows, so that a changed source never loads a stale cache."""
        settings = {name: value for name in SETTING_NAMES if (value := getattr(self, name)) is not None}
        self.prepared = prepare_in_cache(DatasetSpec(self.data_dir or "tdiuc", **settings), self.name)
        self.prepared.get_config(self.name)
        return super().create_config_id({"rows": self.prepared.manifest.data_dir.partition("/")[2]}, custom_features)


class Tdiuc(datasets.ArrowBasedBuilder):
    BUILDER_CONFIG_CLASS = TdiucConfig
    BUILDER_CONFIGS = [TdiucConfig(name=name, version=VERSION) for name in CONFIG_NAMES]  # noqa: RUF012
    DEFAULT_CONFIG_NAME = STANDARD

    def __init__(self, *args: Any, **options: Any) -> None:
        if (name := options.get("config_name")) in CONFIGS and name not in CONFIG_NAMES:
            self.BUILDER_CONFIGS = []  # `datasets` then accepts an unlisted name: here a fold above the default count
        super().__init__(*args, **options)

    def _info(self) -> datasets.DatasetInfo:
        features = datasets.Features.from_arrow_schema(pq.read_schema(self._get_path("train")))
        features["image"] = datasets.Image(mode="RGB")
        return datasets.DatasetInfo(description="VQA data with standard and zero-shot splits.", features=features)

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        splits = self.config.prepared.get_config(self.config.name).rows
        return [datasets.SplitGenerator(name=split, gen_kwargs={"path": self._get_path(split)}) for split in splits]

    def _generate_tables(self, path: str) -> Iterator[tuple[Any, pa.Table]]:
        file = pq.ParquetFile(path)
        key = getattr(datasets.builder, "Key", lambda shard, group: group)  # datasets 3.x takes any key
        for group in range(file.num_row_groups):
            yield key(0, group), file.read_row_group(group).cast(self.info.features.arrow_schema)

    def _get_path(self, split: str) -> str:
        return str(self.config.prepared.get_split_path(self.config.name, split).absolute())
