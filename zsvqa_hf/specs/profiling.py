"""The options of `profile` and `serve`."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Literal

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import StrPath
from zsvqa_hf.specs.base import COUNT, SEED, Bounds, Option, Spec, require_integer, to_list
from zsvqa_hf.specs.dataset import Paths

TEXT_MEASURES = ("words", "depth", "syntax", "grammar")
MEASURES = (*TEXT_MEASURES, "objects")

_DECAY = Bounds("a number above 0 and at most 1", lambda value: 0 < value <= 1)
_PROBABILITY = Bounds("a number from 0 to 1", lambda value: 0 <= value <= 1)
_PORT = Bounds("a number from 1 to 65535", lambda value: 0 < value < 2**16)


@dataclass(frozen=True, kw_only=True)
class ProfileSpec(Spec):
    """The keywords of `profile`. The chunk size and the text sample sizes default to Yu and Sun's."""

    measures: Annotated[
        str | Iterable[str] | None,
        Option(f"Any of {','.join(MEASURES)}. Default: all, but objects only with images.", "NAMES", repeatable=True),
    ] = None
    column: Annotated[str | None, Option("A table's text column. Default: question, caption or text.", "NAME")] = None
    config: Annotated[
        str | Sequence[str] | None, Option("CONFIG or CONFIG/SPLIT of a prepared dataset.", "NAME", repeatable=True)
    ] = None
    split: Annotated[
        str | Sequence[str] | None,
        Option("A split of each config. Default: the reported one.", "NAME", repeatable=True),
    ] = None
    source_config: Annotated[str | None, Option("The config of a Hub-style source.", "NAME")] = None
    by_type: Annotated[bool, Option("Profile each question type as a corpus.")] = False
    chunk_size: Annotated[int, Option("words: the tokens per chunk, for STTR.", "N", COUNT)] = 100_000
    spacy_model: Annotated[StrPath, Option("depth: the tagger that finds nouns.", "NAME")] = "en_core_web_sm"
    corenlp: Annotated[str | None, Option("syntax: a CoreNLP server. Default: $ZSVQA_CORENLP.", "URL")] = None
    trees: Annotated[
        Paths | None,
        Option("syntax: bracketed trees instead of a server, one file per corpus.", "FILE", repeatable=True),
    ] = None
    tree_sample: Annotated[int, Option("syntax: the trees to compare per corpus.", "N", require_integer(2))] = 10_000
    # At 1, a tree's fragments multiply with its size, so the mean follows length more than syntax.
    decay: Annotated[float, Option("syntax: the weight decay of large tree fragments.", "X", _DECAY)] = 0.5
    languagetool: Annotated[
        str | None, Option("grammar: a LanguageTool server. Default: $ZSVQA_LANGUAGETOOL.", "URL")
    ] = None
    grammar_sample: Annotated[int | None, Option("grammar: the texts per corpus. Default: all.", "N", COUNT)] = None
    images: Annotated[Paths | None, Option("objects: a directory or zip of images.", "DIR", repeatable=True)] = None
    image_sample: Annotated[int, Option("objects: the images per corpus.", "N", COUNT)] = 500
    detector: Annotated[str, Option("objects: a transformers object detector.", "NAME")] = "facebook/detr-resnet-50"
    detections: Annotated[
        Paths | None, Option("objects: stored detections, one file in all or per corpus.", "FILE", repeatable=True)
    ] = None
    # The threshold is low, because the text must name the object too.
    min_score: Annotated[float, Option("objects: the minimum score of a detection.", "X", _PROBABILITY)] = 0.5
    seed: Annotated[int, Option("The seed of the samples and the intervals.", "N", SEED)] = 0
    output: Annotated[StrPath | None, Option("An HTML page to write.", "FILE")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.selected_measures:
            raise ZsvqaError(f"`measures=` is empty. Choose from {', '.join(MEASURES)}.")

    @cached_property
    def selected_measures(self) -> list[str]:
        """The requested or default measures, in the order of `MEASURES`."""
        if self.measures is None:
            return list(MEASURES if self.images or self.detections else TEXT_MEASURES)
        names = set(",".join(to_list(self.measures)).lower().replace(",", " ").split())
        if unknown := names - set(MEASURES):
            raise ZsvqaError(f"There is no measure {min(unknown)!r}. Choose from {', '.join(MEASURES)}.")
        return [name for name in MEASURES if name in names]


@dataclass(frozen=True)
class ServeSpec(Spec):
    """The parameters of `zsvqa serve`."""

    server: Annotated[
        Literal["corenlp", "languagetool"], Option("corenlp for syntax, languagetool for grammar.", positional=True)
    ]
    _: KW_ONLY
    port: Annotated[int | None, Option("Default: 9000 for corenlp, 8081 for languagetool.", "N", _PORT)] = None
    parser: Annotated[Literal["shift-reduce", "pcfg"], Option("CoreNLP's parser. pcfg is slower.")] = "shift-reduce"
