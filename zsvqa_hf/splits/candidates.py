"""The image split and the candidate words for families that train both with and without the same words."""

from contextlib import suppress

import numpy as np

from zsvqa_hf.io.hashing import generate_random_keys
from zsvqa_hf.splits import PAIRED, WORD_FOLD
from zsvqa_hf.splits.config import TEST, TRAIN, InsufficientDataError, TokenizedCorpus
from zsvqa_hf.splits.words import WordIndex, sort_unique

MIN_TRAINING_ROWS = 3  # a model cannot learn a word from fewer
_MAX_TRAINING_FRACTION = 0.01  # removing a more frequent word would change the task
_IMAGE_FRACTIONS = (0.6, 0.1)  # of training and validation; test gets the remainder


def split_by_image(words: WordIndex, seed: int) -> np.ndarray:
    """Return each row's split code, determined by its image alone."""
    image_ranks = np.argsort(generate_random_keys(words.image_count, seed, "paired images"))
    boundaries = np.rint(np.cumsum(_IMAGE_FRACTIONS) * words.image_count)
    return np.searchsorted(boundaries, image_ranks, side="right").astype(np.int8)[words.row_image]


def _compute_max_training_rows(image_split: np.ndarray) -> int:
    """Return the maximum number of training rows in which a candidate may occur."""
    return max(MIN_TRAINING_ROWS, int(_MAX_TRAINING_FRACTION * np.count_nonzero(image_split == TRAIN)))


def find_candidates(corpus: TokenizedCorpus, image_split: np.ndarray) -> dict[int, np.ndarray]:
    """Find the concepts that occur in a test row and in a bounded number of training rows.

    With a word list, only its concepts are candidates, and their frequency has no upper bound.

    Tagging is slow, so the caller removes function words from the candidates that it selects.

    Args:
        corpus: The rows.
        image_split: The result of `split_by_image`.

    Returns:
        The training rows that contain each candidate, in any reference, by concept id in a seeded order.
    """
    words, family = corpus.words, corpus.concepts
    word_count, row_count = len(family), len(image_split)
    first_keys = np.arange(word_count + 1) * row_count

    def encode_training_pairs(row: np.ndarray, word: np.ndarray) -> np.ndarray:
        """Return a sorted key for each distinct pair of a word family and a training row."""
        in_training = image_split[row] == TRAIN
        return sort_unique(family[word[in_training]].astype(np.int64) * row_count + row[in_training])

    keys = encode_training_pairs(words.row, words.word)
    is_candidate = np.diff(np.searchsorted(keys, first_keys)) >= MIN_TRAINING_ROWS
    if len(words.other_row):
        keys = sort_unique(np.concatenate([keys, encode_training_pairs(words.other_row, words.other_word)]))
    offsets = np.searchsorted(keys, first_keys)
    if corpus.parameters.held_out_words:
        is_candidate &= words.mask_words(np.array(list(corpus.listed_concepts.values()), int))
    else:
        is_candidate &= np.diff(offsets) <= _compute_max_training_rows(image_split)
    is_candidate &= words.mask_words(family[words.word[image_split[words.row] == TEST]])
    is_candidate[family[corpus.tagger.closed_class_mask]] = False  # too frequent to classify from three sentences
    candidates = np.flatnonzero(is_candidate)
    order = np.argsort(generate_random_keys(word_count, corpus.parameters.seed, "paired words")[candidates])
    return {index: keys[offsets[index] : offsets[index + 1]] % row_count for index in candidates[order].tolist()}


def describe_requirements(corpus: TokenizedCorpus, image_split: np.ndarray) -> str:
    """Return the reason that a family without any held-out word is unavailable."""
    if corpus.parameters.held_out_words:
        return "None of the listed words can be held out. List words that occur in more rows."
    return (
        f"It needs words that occur in a test row and in {MIN_TRAINING_ROWS} to "
        f"{_compute_max_training_rows(image_split):,} training rows, and enough images for three splits. "
        "Add data with more varied words."
    )


def explain_unused_words(corpus: TokenizedCorpus) -> dict[str, str]:
    """Return each word of the word list that the pairs or the folds do not hold out, with the reason."""
    if not (word_list := corpus.parameters.held_out_words):
        return {}
    words, image_split = corpus.words, split_by_image(corpus.words, corpus.parameters.seed)
    candidates = find_candidates(corpus, image_split)
    is_function = corpus.tagger.mask_function_words(np.isin(corpus.concepts, list(corpus.listed_concepts.values())))
    function_concepts = set(corpus.concepts[is_function | corpus.tagger.closed_class_mask].tolist())
    tested_concepts = set(np.unique(corpus.concepts[words.word[image_split[words.row] == TEST]]).tolist())
    held_out: dict[str, set[int]] = {}
    for name, spec in corpus.specs.items():
        if spec.family in (PAIRED, WORD_FOLD):
            concepts = held_out.setdefault(spec.family, set())
            with suppress(InsufficientDataError):
                concepts.update(corpus.get_assignment(name).concept_frequencies)

    reasons = {}
    for word in sorted({word for line in word_list for word in line}):
        if (concept := corpus.listed_concepts.get(word)) is None:
            reasons[word] = (
                "is not a single word" if len(corpus.nlp.make_doc(word)) > 1 else "does not occur in the data"
            )
        elif concept in function_concepts:
            reasons[word] = "is a function word, or shares its line with one"
        elif concept not in tested_concepts:
            reasons[word] = "occurs in no test row"
        elif concept not in candidates:
            reasons[word] = f"occurs in fewer than {MIN_TRAINING_ROWS} training rows"
        elif families := [family for family, concepts in held_out.items() if concept not in concepts]:
            reasons[word] = f"would remove too many training rows of a type in the {' and '.join(families)} configs"
    return reasons
