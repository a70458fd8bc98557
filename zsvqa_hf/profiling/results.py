"""The result types of `profile`. Each corpus has one `Profile`, in which a measure that did not run is None."""

from typing import Any, TypedDict

from zsvqa_hf.errors import ZsvqaError


class MeasureUnavailableError(ZsvqaError):
    """A measure's server, package or data is missing. The message goes into `left_out`, and other measures run."""


class Words(TypedDict):
    tokens: int | None
    types: int | None
    mean_length: float | None
    sttr: float | None
    lengths: dict[str, int] | None  # the number of texts of each length


class Depth(TypedDict):
    mean: float
    nouns: int
    stemmed_mean: float | None
    stems: int


class TTest(TypedDict):
    """Both fields are None if the variance is zero."""

    t: float | None
    p: float | None


class SimilarityDifference(TTest):
    difference: float
    interval: list[float]


class TreeSimilarity(TypedDict):
    mean: float
    deviation: float
    interval: list[float]
    against: dict[str, SimilarityDifference]  # by the other corpus's name


class Syntax(TypedDict):
    trees: int
    skipped: int  # sampled texts that are too long or have no token
    words: TreeSimilarity  # with words as leaves
    tags: TreeSimilarity


class Grammar(TypedDict):
    texts: int
    error_types: int
    errors_per_text: float
    errors_per_text_without_spelling: float
    rules: dict[str, int]
    languagetool: str  # its version


class ObjectDifference(TTest):
    distance: float | None


class Objects(TypedDict):
    images: int
    counts: dict[str, int]  # the number of images in which each object is detected and named, descending
    frequencies: dict[str, float]
    common: list[str]
    against: dict[str, ObjectDifference]


class Profile(Words):
    name: str
    texts: int
    depth: Depth | None
    syntax: Syntax | None
    grammar: Grammar | None
    objects: Objects | None
    left_out: dict[str, str]  # the reason for each skipped measure
    notes: list[str]
    settings: dict[str, Any]
