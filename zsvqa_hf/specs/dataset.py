"""The options of `prepare`, `load`, `audit` and `export`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import StrPath, to_path, to_paths
from zsvqa_hf.specs.base import Option, Spec, require_integer

if TYPE_CHECKING:
    from zsvqa_hf.dataset.prepared import Prepared

Paths: TypeAlias = StrPath | Sequence[StrPath]
Data: TypeAlias = "StrPath | Prepared"

DATA_HELP = "A prepared dataset or an export."
COLUMNS = Option(
    "The source's header for a standard column. An empty one ignores the column.", "COLUMN=HEADER", flags=("--column",)
)


@dataclass(frozen=True)
class SourceSpec(Spec):
    """The inputs, and how their columns are read."""

    source: Annotated[
        Any,
        Option(
            "demo, tdiuc, hf://datasets/OWNER/NAME, or the path of a dataset's files, a prepared dataset or an export. "
            "In Python also a `datasets` object or a DataFrame.",
            positional=True,
        ),
    ] = None
    _: KW_ONLY
    train: Annotated[Paths, Option("Training files, instead of a source.", "FILE")] = ()
    validation: Annotated[Paths, Option("Validation files, together with `train=`.", "FILE")] = ()
    source_config: Annotated[str | None, Option("The config of a Hub-style source that has several.", "NAME")] = None
    columns: Annotated[Mapping[str, str | None] | None, COLUMNS] = None
    reference_type: Annotated[
        Literal["votes", "alternatives"] | None,
        Option("Whether a question's references are annotators' votes or accepted alternatives. Default: inferred."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source is not None and self._files_by_split:
            raise ZsvqaError(
                "`train=` and `validation=` replace the source. Pass only them, and the directory as `output=`."
            )
        if self.source is None and not self._files_by_split:
            raise ZsvqaError(
                "No source is given. Name it first, as in `zsvqa run demo --models bow`, or pass its files as "
                "`train=` and `validation=`."
            )

    @property
    def inputs(self) -> Any:
        """`source`, or else the files by split."""
        return self._files_by_split or self.source

    def is_built_in(self, name: str) -> bool:
        """Whether the source is the built-in one of this name. A `Path` never is."""
        return isinstance(self.source, str) and self.source == name

    @property
    def _files_by_split(self) -> dict[str, list[Path]]:
        files = {"train": self.train, "validation": self.validation}
        return {split: to_paths(paths) for split, paths in files.items() if paths}


@dataclass(frozen=True)
class OutputOptions(Spec):
    """The output directory: positional after a source, and named where files replace the source."""

    out: Annotated[StrPath | None, Option("The output directory.", positional=True)] = None
    _: KW_ONLY
    output: Annotated[StrPath | None, Option("The output directory, if `train=` replaces the source.", "OUT")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out and self.output:
            raise ZsvqaError(f"The output directory is given twice: {self.out} and {self.output}. Pass one.")

    @property
    def output_directory(self) -> Path | None:
        return to_path(directory) if (directory := self.out or self.output) else None


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Spec):
    """Where the image files are."""

    images: Annotated[Paths, Option("A directory or zip archive of images.", "DIR", repeatable=True)] = ()
    download_images: Annotated[bool, Option("Download the COCO and Visual Genome archives that are needed.")] = False
    skip_bad_images: Annotated[bool, Option("Exclude the questions whose image is missing or damaged.")] = False


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Spec):
    """The parameters of the split families, except for the seed."""

    thresholds: Annotated[
        StrPath | Mapping[str, int] | None,
        Option(
            "The maximum frequency of a held-out word in each question type. Default: paper for full TDIUC, else auto.",
            "paper|auto|FILE",
        ),
    ] = None
    spacy_model: Annotated[StrPath | None, Option("The tagger. Default: en_core_web_sm.", "NAME_OR_DIR")] = None
    folds: Annotated[
        int | None,
        Option("The number of word folds, the configs word_fold_0 to word_fold_K-1.", "K", require_integer(2)),
    ] = None
    held_out_words: Annotated[
        StrPath | None,
        Option("The words for the paired configs and the folds: one per line, or synonyms between commas.", "FILE"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DatasetSpec(SplitOptions, ImageOptions, SourceSpec):
    """Everything that determines a prepared dataset."""

    seed: Annotated[int | None, Option("The seed of the held-out words and the sampling. Default: 0.", "N")] = None


@dataclass(frozen=True, kw_only=True)
class PrepareSpec(OutputOptions, DatasetSpec):
    """The parameters of `prepare`."""

    wait: Annotated[bool, Option("Wait for another process that writes to the output.", python_only=True)] = False
    keep_split: Annotated[bool, Option("Raise rather than replace an existing split.", python_only=True)] = False


@dataclass(frozen=True)
class LoadSpec(DatasetSpec):
    """The parameters of `load`."""

    config: Annotated[str, Option("The config to load.")] = "standard"
    _: KW_ONLY
    split: Annotated[str | None, Option("The split to load. Default: all of them.")] = None
    streaming: Annotated[bool, Option("Return iterable datasets, as `datasets.load_dataset` does.")] = False


@dataclass(frozen=True)
class AuditSpec(Spec):
    """The parameters of `audit`."""

    prepared: Annotated[Data, Option(DATA_HELP, positional=True)]


@dataclass(frozen=True)
class ExportSpec(Spec):
    """The parameters of `export`."""

    prepared: Annotated[Data, Option(DATA_HELP, positional=True)]
    out: Annotated[StrPath, Option("A new or empty directory.", positional=True)]
    _: KW_ONLY
    with_images: Annotated[bool, Option("Include each image once, without its metadata.")] = False
