"""The observations of a split family on a set of questions, and the groups that costs are reported for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.cost.estimator import NO_WORD, Design
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.columns import Column, ListColumn, factorize
from zsvqa_hf.io.ids import locate_ids, normalize_ids
from zsvqa_hf.scoring.breakdown import WORD_LOCATIONS
from zsvqa_hf.scoring.references import References
from zsvqa_hf.scoring.results import AlignedPredictions
from zsvqa_hf.splits import CONFIGS
from zsvqa_hf.splits.config import HeldOutWord

_ANSWER, _CONTROL = WORD_LOCATIONS.index("answer"), WORD_LOCATIONS.index("control")
_FREQUENCY_BINS = {"0–9": 0, "10–29": 10, "30–99": 30, "100–299": 100, "300–999": 300, "1,000+": 1000}

Groups = dict[str, np.ndarray]  # a mask over the observations, by name


@dataclass(frozen=True)
class Observations:
    """A design, with what describes each of its observations."""

    prepared: Prepared
    configs: Sequence[str]
    references: References  # of the last condition
    design: Design
    locations: np.ndarray  # indices in `WORD_LOCATIONS`
    words: ListColumn  # all words of the row that the condition holds out
    word_records: Sequence[HeldOutWord]
    record_indices: np.ndarray  # of the word that the observation is attributed to, or NO_WORD

    @classmethod
    def from_conditions(cls, prepared: Prepared, conditions: dict[str, AlignedPredictions]) -> Self:
        """List the observations.

        Args:
            prepared: The dataset.
            conditions: Any one seed's predictions for each config of a family, on the same questions.

        Raises:
            ZsvqaError: No question has a held-out word and a condition that was trained on all of its words.
        """
        last = list(conditions.values())[-1]
        references, is_pair = last.references, any(CONFIGS[name].trains_on_held_out_words for name in conditions)
        held_out = {
            index: seed.references.held_out
            for index, (config, seed) in enumerate(conditions.items())
            if seed.references.held_out and not CONFIGS[config].trains_on_held_out_words
        }
        locations = np.full((len(conditions), len(references.question_ids)), _CONTROL)
        for index, words in held_out.items():
            locations[index] = words.locations
        is_seen = locations == _CONTROL
        if not (is_observed := ~is_seen & is_seen.any(axis=0)).any():
            raise ZsvqaError(
                f"No question of {references.name} has a held-out word, so there is no cost to measure. Use the test "
                "split, a larger sample, or the word folds."
            )
        if is_pair:
            is_observed[-1], is_seen[-1] = True, False  # adds the control rows
        condition, row = np.nonzero(is_observed)

        parts = [words.words.take(row[condition == index]) for index, words in held_out.items()]
        observed_words = ListColumn(
            Column.concatenate([part.items for part in parts]), np.concatenate([part.lengths for part in parts])
        )
        word_info = {word: record for words in held_out.values() for word, record in words.word_info.items()}
        records = [word_info[word] for word in observed_words.items.values]
        record_indices = _attribute_words(observed_words, records, locations[condition, row], references, row)
        concepts = Column.from_iterable(word_info[word].concept or word for word in observed_words.items.values).codes
        design = Design(
            row=row,
            condition=condition,
            is_seen=is_seen[:, row],
            word=np.append(concepts.astype(np.int64), NO_WORD)[record_indices],
            image=factorize(last.require_images())[1][row],
            weight=last.example_scores.row_weights[row],
        )
        location = locations[condition, row]
        return cls(prepared, list(conditions), references, design, location, observed_words, records, record_indices)

    def group_by_location(self) -> Groups:
        return {name: self.locations == code for code, name in enumerate(WORD_LOCATIONS)}

    def group_by_type(self) -> Groups:
        types = self.references.types
        return {name: types.codes[self.design.row] == code for code, name in enumerate(types.values)}

    def group_by_question_text(self) -> Groups:
        return {"memorized": self.is_memorized, "new": ~self.is_memorized}

    def group_by_frequency(self) -> Groups:
        """Group by the word's number of training rows. Datasets of release 0.2 do not record it."""
        frequencies = [-1 if word.training_frequency is None else word.training_frequency for word in self.word_records]
        bins = np.searchsorted(list(_FREQUENCY_BINS.values()), [*frequencies, -1], side="right")[self.record_indices]
        return {name: bins == index for index, name in enumerate(_FREQUENCY_BINS, start=1) if (bins == index).any()}

    def group_by_part_of_speech(self) -> Groups:
        parts = Column.from_iterable([*(word.part_of_speech or "" for word in self.word_records), ""]).sort()
        codes = parts.codes[self.record_indices]
        return {name: codes == code for code, name in enumerate(parts.values) if name and (codes == code).any()}

    @cached_property
    def is_memorized(self) -> np.ndarray:
        """Whether a training row of one of the observation's seen conditions has the same question, in any case."""
        table = self.prepared.read(self.configs[0], self.references.split_name, ["question_id", "question"])
        rows = locate_ids(self.references.question_ids, normalize_ids(table["question_id"]))[self.design.row]
        questions = _normalize_questions(table).take(rows).combine_chunks().dictionary_encode()
        is_memorized = np.zeros(len(rows), bool)
        for config, is_seen in zip(self.configs, self.design.is_seen, strict=True):
            if is_seen.any():
                training = _normalize_questions(self.prepared.read(config, "train", ["question"]))
                matches = pc.index_in(training, questions.dictionary).drop_null().to_numpy()
                is_memorized |= is_seen & np.isin(questions.indices.to_numpy(), matches)
        return is_memorized


def _normalize_questions(rows: pa.Table) -> pa.ChunkedArray:
    return pc.utf8_trim_whitespace(pc.utf8_lower(rows["question"]))


def _attribute_words(
    words: ListColumn, records: Sequence[HeldOutWord], locations: np.ndarray, references: References, rows: np.ndarray
) -> np.ndarray:
    """Return the code of one word per observation: a word of the answer first, then the most frequent."""
    in_answer = np.zeros(len(words.items), bool)
    answers, answer_starts, item_rows = references.answers, references.answers.starts, words.rows
    for item in np.flatnonzero(((words.lengths > 1) & (locations == _ANSWER))[item_rows]).tolist():
        row, word = rows[item_rows[item]], words.items.values[words.items.codes[item]]
        codes = answers.items.codes[answer_starts[row] : answer_starts[row] + answers.lengths[row]]
        in_answer[item] = any(word in str(answers.items.values[code]).lower() for code in codes)
    frequencies = np.array([record.training_frequency or 0 for record in records])[words.items.codes]
    order = np.lexsort((-frequencies, ~in_answer, item_rows))
    codes, has_word = np.full(len(rows), NO_WORD), locations != _CONTROL
    codes[has_word] = words.items.codes[order[words.starts[has_word]]]
    return codes
