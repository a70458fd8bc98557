"""Loading spaCy's English model, and tagging with it."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import to_path
from zsvqa_hf.io.progress import show_progress, split_batches

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc

DEFAULT_MODEL = "en_core_web_sm"
_BATCH_SIZE = 128
_BATCH_CHARACTERS = 32_000  # long texts go in smaller batches, since the tagger takes about 3 kB a character
_THREAD_COUNT = min(4, os.cpu_count() or 1)


def load_model(name: str | Path = DEFAULT_MODEL) -> "Language":
    """Load a pipeline that only tags. Its lemmatizer is loaded for its tables, and is disabled.

    Args:
        name: An installed model's name, or a model directory.

    Raises:
        ZsvqaError: The model is missing, is not English, or lacks a tagger or a lemmatizer.
    """
    import spacy
    from thinc.api import use_ops

    name = to_path(name) if str(name).startswith("~") else name  # spaCy finds a package only by a string
    try:
        with use_ops("numpy", use_blis=False):  # NumPy's BLAS can be twice as fast, when limited to one thread
            nlp = spacy.load(name, exclude=["parser", "senter", "ner", "attribute_ruler"], disable=["lemmatizer"])
    except OSError:
        hint = "Run `zsvqa setup`" if name == DEFAULT_MODEL else f"Run `python -m spacy download {name}`"
        raise ZsvqaError(f"spaCy has no model {name!r}. {hint}, or pass a model directory as `spacy_model=`.") from None
    if nlp.lang != "en" or not {"tagger", "lemmatizer"} <= set(nlp.component_names):
        raise ZsvqaError(f"{name} is not an English pipeline with a tagger and a lemmatizer. Use {DEFAULT_MODEL}.")
    return nlp


def tag_texts(nlp: "Language", texts: list[str], *, label: str) -> dict[str, list[tuple[str, str]]]:
    """Return each text's lower-cased tokens with their Penn Treebank tags. `label` names the progress bar."""
    from threadpoolctl import threadpool_limits

    def tag_batch(docs: list["Doc"]) -> list[list[tuple[str, str]]]:
        return [[(token.lower_, token.tag_) for token in doc] for doc in nlp.pipe(docs)]

    if not texts:
        return {}
    tokenized = (
        list(map(nlp.make_doc, part))
        for batch in split_batches(texts, _BATCH_SIZE)
        for part in split_batches(batch, math.ceil(len(batch) * _BATCH_CHARACTERS / (1 + sum(map(len, batch)))))
    )
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_THREAD_COUNT) as pool:  # most of the work is outside the GIL
        tagged = chain.from_iterable(pool.map(tag_batch, tokenized))
        return dict(zip(texts, show_progress(tagged, label=label, total=len(texts)), strict=True))


def compute_model_fingerprint(nlp: "Language") -> str:
    """Return the model's name and version, and a digest of its weights, because retraining changes neither."""
    return _hash_model(nlp, excluded_parts=["meta", "config"])  # their serialization varies with spaCy's version


def has_fingerprint(nlp: "Language", recorded: str) -> bool:
    """Return whether `recorded` identifies `nlp`. In older datasets, the digest also covers its meta and config."""
    return recorded == compute_model_fingerprint(nlp) or recorded == _hash_model(nlp, excluded_parts=[])


def _hash_model(nlp: "Language", excluded_parts: list[str]) -> str:
    weights = hashlib.sha256(nlp.to_bytes(exclude=["vocab", "tokenizer", "lemmatizer", *excluded_parts]))
    return f"{nlp.lang}_{nlp.meta['name']} {nlp.meta['version']} {weights.hexdigest()[:8]}"
