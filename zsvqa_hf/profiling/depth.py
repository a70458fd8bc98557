"""The `depth` measure: the specificity of a corpus's nouns, as the length of their WordNet hypernym paths."""

import io
import os
import warnings
from collections.abc import Iterable
from functools import cache
from statistics import fmean
from typing import Any

import nltk
import numpy as np
from nltk.corpus.reader.wordnet import WordNetCorpusReader
from nltk.stem import PorterStemmer

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import to_path
from zsvqa_hf.profiling.results import Depth, MeasureUnavailableError
from zsvqa_hf.profiling.texts import TextCorpus
from zsvqa_hf.specs.profiling import ProfileSpec
from zsvqa_hf.text.spacy_model import load_model, tag_texts

_SYSTEM_DIRECTORY = "/usr/share/wordnet"  # Debian's and Ubuntu's
_LEXICOGRAPHER_FILE_COUNT = 45
_HINT = (
    "Install it with `python -m nltk.downloader wordnet` or `apt install wordnet-base`, "
    "or set WNSEARCHDIR to the directory that contains data.noun."
)
_TEXTS_PER_WORD = 5  # so that tagging time grows with the vocabulary size, not the corpus size


def measure_depth(corpus: TextCorpus, spec: ProfileSpec) -> Depth:
    """Compute the mean depth of the distinct nouns, and of their stems."""
    wordnet = load_wordnet()
    stem = PorterStemmer().stem

    def compute_depths(words: Iterable[str]) -> list[float]:
        first_senses = [senses[0] for word in words if (senses := wordnet.synsets(word, "n"))]
        return [fmean(map(len, sense.hypernym_paths())) for sense in first_senses]

    stems = {word: stem(word) for word in corpus.tokens.vocabulary}
    candidates = {word for word in stems if wordnet.morphy(word, "n") or wordnet.morphy(stems[word], "n")}
    nouns = _find_nouns(corpus, candidates, _load_tagger(os.fspath(spec.spacy_model)))
    noun_depths, stem_depths = compute_depths(nouns), compute_depths({stems[noun] for noun in nouns})
    if not noun_depths:
        raise MeasureUnavailableError("It needs English nouns, and the corpus has no noun that is in WordNet.")
    return {
        "mean": fmean(noun_depths),
        "nouns": len(noun_depths),
        "stemmed_mean": fmean(stem_depths) if stem_depths else None,
        "stems": len(stem_depths),
    }


def _find_nouns(corpus: TextCorpus, candidates: set[str], nlp: Any) -> set[str]:
    """Return the candidates that spaCy tags as a noun in one of the first `_TEXTS_PER_WORD` texts with them."""
    tokens = corpus.tokens
    order = np.argsort(tokens.ids, kind="stable")
    text_indices = np.repeat(np.arange(len(tokens.lengths)), tokens.lengths)[order]
    ends = np.cumsum(np.bincount(tokens.ids))
    undecided = {
        word: corpus.rows["text"].take(np.unique(rows)[:_TEXTS_PER_WORD]).to_pylist()
        for word, rows in zip(tokens.vocabulary, np.split(text_indices, ends[:-1]), strict=True)
        if word in candidates
    }
    nouns: set[str] = set()
    nouns_by_text: dict[str, set[str]] = {}
    for occurrence in range(_TEXTS_PER_WORD):
        untagged = sorted({texts[occurrence] for texts in undecided.values()} - nouns_by_text.keys())
        for text, tagged in tag_texts(nlp, untagged, label=f"Nouns of {corpus.name}").items():
            nouns_by_text[text] = {word for word, tag in tagged if tag.startswith("NN")}
        nouns |= {word for word, texts in undecided.items() if word in nouns_by_text[texts[occurrence]]}
        undecided = {
            word: texts for word, texts in undecided.items() if word not in nouns and len(texts) > occurrence + 1
        }
    return nouns


@cache
def _load_tagger(name: str) -> Any:
    try:
        return load_model(name)
    except ZsvqaError as error:
        raise MeasureUnavailableError(str(error)) from None


class _EnglishReader(WordNetCorpusReader):
    """Reads WordNet without `lexnames` and `index.sense`, which Debian omits and hypernym paths do not need."""

    def open(self, file: str) -> Any:
        if file == "lexnames":
            return io.StringIO("".join(f"{number} file.{number} 0\n" for number in range(_LEXICOGRAPHER_FILE_COUNT)))
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        """Skip the multilingual mapping, which reads `index.sense`."""


def load_wordnet() -> WordNetCorpusReader:
    """Load WordNet 3.0 from `$WNSEARCHDIR` if it is set, else from NLTK's data or the system package."""
    return _open_wordnet(os.environ.get("WNSEARCHDIR"))


@cache
def _open_wordnet(directory: str | None) -> WordNetCorpusReader:
    root = (
        _register_directory(directory) if directory else _find_nltk_wordnet() or _register_directory(_SYSTEM_DIRECTORY)
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The multilingual functions")
            wordnet = _EnglishReader(root, None)
    except (OSError, ValueError) as error:
        raise MeasureUnavailableError(f"NLTK cannot read the WordNet in {root} ({error}). {_HINT}") from None
    if (version := wordnet.get_version()) != "3.0":
        raise MeasureUnavailableError(f"It needs WordNet 3.0, and {root} contains version {version}. {_HINT}")
    return wordnet


def _find_nltk_wordnet() -> Any:
    for name in ("corpora/wordnet", "corpora/wordnet.zip/wordnet/"):
        try:
            return nltk.data.find(name)
        except LookupError:
            continue
    return None


def _register_directory(name: str) -> str:
    directory = to_path(name).resolve()
    if not (directory / "data.noun").is_file():
        raise MeasureUnavailableError(f"It needs WordNet 3.0, which is not in {directory}. {_HINT}")
    nltk.data.path.append(str(directory))  # NLTK reads only from directories on this list
    return str(directory)
