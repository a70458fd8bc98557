"""Parts of speech, and the function words, which are never held out. spaCy tags each word in a few sentences."""

from collections import Counter, defaultdict
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from zsvqa_hf.io.hashing import generate_random_keys
from zsvqa_hf.splits.words import WordIndex
from zsvqa_hf.text.spacy_model import tag_texts

if TYPE_CHECKING:
    from spacy.language import Language

# Conjunctions, determiners, personal and possessive pronouns, particles and prepositions, modals.
FUNCTION_TAGS = {"CC", "DT", "PDT", "WDT", "PRP", "PRP$", "WP$", "POS", "RP", "IN", "TO", "MD"}
# The examples in section 4 of the published method. spaCy splits "one's" into two tokens.
LISTED_WORDS = frozenset(
    """and or but if while although the a some most every which you she i it me at on out over that up with
    my your his her its one 's ’s our their can should""".split()
)
# A one-word answer gives the tagger no context, so these count as function words if they occur in no question.
_CLOSED_CLASSES = frozenset(
    """aboard about above across after against along alongside amid among around as atop before behind below beneath
    beside besides between beyond by despite down during except for from in inside into near of off onto outside past
    per since through throughout to toward towards under underneath until upon via within without
    because nor though unless whereas whether yet all an another any both each either neither these this those
    he him we us they them mine yours hers ours theirs myself yourself himself herself itself ourselves themselves
    could may might must shall will would""".split()
)
_PARTS_OF_SPEECH = {"NN": "noun", "VB": "verb", "JJ": "adjective", "RB": "adverb", "CD": "number"}  # by tag prefix
_MAX_SENTENCES = 3


class Tagger:
    """Tags words on demand, and caches the results. Thread-safe."""

    def __init__(self, words: WordIndex, rows: pa.Table, nlp: "Language") -> None:
        self.words, self.rows, self.nlp = words, rows, nlp
        self.listed_mask = np.array([word in LISTED_WORDS for word in words.vocabulary], bool)
        in_no_question = np.bincount(words.question_words.flatten(), minlength=len(words.vocabulary)) == 0
        self.closed_class_mask = np.array([word in _CLOSED_CLASSES for word in words.vocabulary], bool)
        self._is_function = self.listed_mask | (in_no_question & self.closed_class_mask)
        # A word that occurs only in other references has no sentence to tag.
        self._is_classified = self._is_function | (words.word_counts == 0)
        self._sentence_tags: dict[str, dict[str, str]] = {}  # of each word, in each tagged sentence
        self._word_tags: dict[int, list[str]] = {}  # each word's tags
        self._lock = Lock()  # the families are assigned concurrently

    def mask_function_words(self, word_mask: np.ndarray) -> np.ndarray:
        """Restrict `word_mask`, a mask over the vocabulary, to its function words."""
        with self._lock:
            if (unclassified := word_mask & ~self._is_classified).any():
                self._classify_words(self._sample_sentences(unclassified))
                self._is_classified |= unclassified
            return word_mask & self._is_function

    def get_parts_of_speech(self, word_mask: np.ndarray) -> list[str]:
        """Return each masked word's most frequent part of speech: noun, verb, adjective, adverb, number or other."""
        self.mask_function_words(word_mask)
        tags = (self._word_tags.get(word, [""]) for word in np.flatnonzero(word_mask).tolist())
        return [Counter(_PARTS_OF_SPEECH.get(tag[:2], "other") for tag in votes).most_common(1)[0][0] for votes in tags]

    def _classify_words(self, sentences: dict[int, list[str]]) -> None:
        """Classify by a majority vote of three sentences. The third is tagged only if the first two disagree."""

        def get_tags(word: int, count: int) -> list[str]:
            return [self._sentence_tags[text].get(self.words.vocabulary[word], "") for text in sentences[word][:count]]

        def get_votes(word: int, count: int) -> list[bool]:
            return [tag in FUNCTION_TAGS for tag in get_tags(word, count)]

        self._tag_sentences({text for texts in sentences.values() for text in texts[:2]})
        sentence_counts = {word: _MAX_SENTENCES if len(set(get_votes(word, 2))) > 1 else 2 for word in sentences}
        self._tag_sentences({text for word, count in sentence_counts.items() for text in sentences[word][:count]})
        for word, count in sentence_counts.items():
            self._word_tags[word] = get_tags(word, count)
            self._is_function[word] = 2 * sum(get_votes(word, count)) >= len(self._word_tags[word])

    def _tag_sentences(self, sentences: set[str]) -> None:
        tagged = tag_texts(self.nlp, sorted(sentences - self._sentence_tags.keys()), label="Tagging rare words")
        self._sentence_tags |= {text: dict(tokens) for text, tokens in tagged.items()}

    def _sample_sentences(self, word_mask: np.ndarray) -> dict[int, list[str]]:
        """Sample each masked word's questions, or its answers if it has none, independently of the split seed."""
        words = self.words
        occurrences = np.flatnonzero(word_mask[words.word])
        word, row = words.word[occurrences], words.row[occurrences]
        in_answer = occurrences >= len(words.question_words.flatten())
        random_keys = (generate_random_keys(len(self.rows), 0, "sentences")[row] >> 28).astype(np.int64)
        order = np.argsort((2 * word.astype(np.int64) + in_answer) << 36 | random_keys)  # by word, questions first
        word, row, in_answer = word[order], row[order], in_answer[order]
        first = np.searchsorted(word, word)
        is_sampled = (np.arange(len(word)) - first < _MAX_SENTENCES) & (in_answer == in_answer[first])
        questions, answers = (self.rows[name].take(row[is_sampled]).to_pylist() for name in ("question", "answer"))
        sentences = defaultdict(list)
        for word_index, is_answer, question, answer in zip(
            word[is_sampled].tolist(), in_answer[is_sampled], questions, answers, strict=True
        ):
            sentences[word_index].append(answer if is_answer else question)
        return sentences
