"""The `words` measure (counts, lengths, standardized type-token ratio), and checks of the corpora's formatting."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.profiling.results import Words
from zsvqa_hf.profiling.texts import TextCorpus
from zsvqa_hf.text.tokens import Tokens

_MIN_REPORTED_DIFFERENCE = 0.2  # in the fraction of texts; occasional typing errors cause smaller differences
_FORMATTING_PREDICATES: dict[tuple[str, str], Callable[[pa.ChunkedArray], pa.ChunkedArray]] = {
    ("case", "are all lower case"): pc.utf8_is_lower,
    ("case", "are all upper case"): pc.utf8_is_upper,
    ("final punctuation", "end in punctuation"): lambda texts: pc.match_substring_regex(texts, r"""[.?!…][ "'”’)]*$"""),
}


def measure_words(tokens: Tokens, chunk_size: int) -> Words:
    lengths = np.bincount(tokens.lengths)
    return {
        "tokens": len(tokens.ids),
        "types": len(tokens.vocabulary),
        "mean_length": len(tokens.ids) / len(tokens.lengths),
        "sttr": _compute_sttr(tokens.ids, chunk_size),
        "lengths": {str(length): int(lengths[length]) for length in np.flatnonzero(lengths)},
    }


def _compute_sttr(ids: np.ndarray, chunk_size: int) -> float | None:
    """Return the mean number of types per 100 tokens over complete chunks, or None if there is no such chunk."""
    if not (chunk_count := len(ids) // chunk_size):
        return None
    chunks = np.sort(ids[: chunk_count * chunk_size].reshape(chunk_count, chunk_size))
    return 100 * (chunk_count + int(np.count_nonzero(chunks[:, 1:] != chunks[:, :-1]))) / chunks.size


def describe_formatting_differences(corpora: Sequence[TextCorpus]) -> list[str]:
    """Return a note for each formatting difference, which names the two corpora that differ most."""
    if len(corpora) < 2:
        return []
    notes = []
    for (aspect, trait), predicate in _FORMATTING_PREDICATES.items():
        fractions = sorted((pc.mean(predicate(corpus.rows["text"])).as_py(), corpus.name) for corpus in corpora)
        (low, low_name), (high, high_name) = fractions[0], fractions[-1]
        if high - low >= _MIN_REPORTED_DIFFERENCE:
            notes.append(
                f"The corpora differ in {aspect}: {high:.0%} of the texts of {high_name} {trait}, and {low:.0%} of "
                f"those of {low_name}. That changes tags and trees, and can reverse a comparison. Normalize both."
            )
    return notes
