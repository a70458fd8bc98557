"""Accuracy on a split with held-out words, by the word's location, novelty and part of speech."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NotRequired, Self, TypedDict, cast

import numpy as np

from zsvqa_hf.io.columns import Column, ListColumn
from zsvqa_hf.metrics import ExampleScores, Resampled
from zsvqa_hf.scoring.resampling import estimate_contrast
from zsvqa_hf.splits import CONFIGS

if TYPE_CHECKING:
    from zsvqa_hf.dataset.prepared import Prepared
    from zsvqa_hf.splits.config import HeldOutWord

WORD_LOCATIONS = ("question", "answer", "control")
MIN_WORD_ROWS = 5  # with fewer rows, sampling noise dominates the ranking
MAX_LISTED_WORDS = 10


class Group(TypedDict):
    """Simple accuracy on a subset of the rows, in percent."""

    count: int
    accuracy: float
    interval: list[float]
    std: NotRequired[float]  # over several seeds


class WordCost(TypedDict):
    """Simple accuracy on the rows that contain a word. `cost` is `baseline` minus `accuracy`, in points."""

    word: str
    count: int
    accuracy: float
    baseline: float
    cost: float


class Breakdown(TypedDict):
    """Accuracy by group. Empty groups are omitted. A row with words of two parts of speech counts in both."""

    place: dict[str, Group]  # question, answer, control
    novelty: dict[str, Group]  # new, seen_under_another_type, seen_in_training
    part_of_speech: dict[str, Group]
    words: list[WordCost]  # the baseline is the accuracy on the other rows of the same types


@dataclass(frozen=True)
class HeldOut:
    """The held-out words of each row of a split."""

    locations: np.ndarray  # each row's index in `WORD_LOCATIONS`
    words: ListColumn
    word_info: Mapping[str, "HeldOutWord"]
    seen_novelty: str  # the novelty of a row whose held-out words all occur in training

    @classmethod
    def from_split(cls, prepared: "Prepared", config: str, split: str) -> Self | None:
        """Read a split's held-out words. Return None if no row has one."""
        words = ListColumn.from_values(prepared.read(config, split, ["held_out_words"])["held_out_words"])
        if not len(words.items):
            return None
        location_names = prepared.word_places(config, split)
        locations = np.argmax([location_names == location for location in WORD_LOCATIONS], axis=0)
        seen_novelty = "seen_in_training" if CONFIGS[config].trains_on_held_out_words else "seen_under_another_type"
        return cls(locations, words, prepared.held_out_words(config), seen_novelty)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, locations=self.locations[rows], words=self.words.take(rows))

    def group_by_location(self) -> dict[str, np.ndarray]:
        return {location: np.flatnonzero(self.locations == code) for code, location in enumerate(WORD_LOCATIONS)}

    @cached_property
    def groups(self) -> dict[tuple[str, str], np.ndarray]:
        """The row indices of each group of a `Breakdown`, starting with the word locations."""
        is_new = self._mask_rows_with(self.words.items.mask(lambda word: not self.word_info[word].in_training))
        parts = self.words.items.map(lambda word: self.word_info[word].part_of_speech or "").sort()
        groups = {
            **{("place", location): self.locations == code for code, location in enumerate(WORD_LOCATIONS)},
            ("novelty", "new"): is_new,
            ("novelty", self.seen_novelty): ~is_new & (self.words.lengths > 0),
            **{
                ("part_of_speech", part): self._mask_rows_with(parts.codes == index)
                for index, part in enumerate(parts.values)
            },
        }
        return {group: np.flatnonzero(rows) for group, rows in groups.items() if group[1] and rows.any()}

    def _mask_rows_with(self, words: np.ndarray) -> np.ndarray:
        return np.bincount(self.words.rows[words], minlength=len(self.locations)) > 0


def compute_breakdown(
    held_out: HeldOut, examples: Sequence[ExampleScores], resampled: Sequence[Resampled]
) -> Breakdown:
    """Compute one model's breakdown from each seed's scores and its resamples of `held_out.groups`."""
    observed = [seed.observed for seed in resampled]
    intervals = resampled[0].compute_intervals() if len(resampled) == 1 else estimate_contrast([resampled]).intervals
    sections: dict[str, dict[str, Group]] = {"place": {}, "novelty": {}, "part_of_speech": {}}
    for index, ((section, name), rows) in enumerate(held_out.groups.items()):
        seeds = [seed[index] for seed in observed]
        sections[section][name] = {
            "count": len(rows),
            "accuracy": float(np.mean(seeds)),
            "interval": intervals[index].tolist(),
        }
        if len(seeds) > 1:
            sections[section][name]["std"] = float(np.std(seeds, ddof=1))
    words, mean = held_out.words, replace(examples[0], scores=np.mean([seed.scores for seed in examples], axis=0))
    word_costs = rank_word_costs(words.items, mean.scores[words.rows], _compute_baseline(mean, words))
    return cast(Breakdown, {**sections, "words": word_costs})


def _compute_baseline(examples: ExampleScores, words: ListColumn) -> np.ndarray:
    """For each word in each row, return the accuracy, from 0 to 1, on the rows of that type without the word."""
    types, scores = examples.types.codes[words.rows], examples.scores[words.rows]
    _, pairs = np.unique(words.items.codes * len(examples.counts) + types, return_inverse=True)
    other_counts = examples.counts[types] - np.bincount(pairs)[pairs]
    score_sums = examples.sum_by_type(examples.scores)[types] - np.bincount(pairs, scores)[pairs]
    return np.where(other_counts > 0, score_sums / np.maximum(other_counts, 1), examples.scores.mean())


def rank_word_costs(words: Column, scores: np.ndarray, baseline: np.ndarray) -> list[WordCost]:
    """Rank words by the number of correct answers lost against `baseline`, minus two standard errors.

    Each argument has one item for each word in each row.
    """
    words = words.sort()
    counts, score_sums, expected = (np.bincount(words.codes, values) for values in (None, scores, baseline))
    lost = (expected - score_sums).round(9)
    lower_bounds = lost - 2 * np.sqrt(np.bincount(words.codes, (baseline - scores) ** 2)).round(9)
    candidates = np.flatnonzero((counts >= MIN_WORD_ROWS) & (lost > 0))
    return [
        {
            "word": words.values[code],
            "count": int(counts[code]),
            "accuracy": float(100 * score_sums[code] / counts[code]),
            "baseline": float(100 * expected[code] / counts[code]),
            "cost": float(100 * lost[code] / counts[code]),
        }
        for code in candidates[np.argsort(-lower_bounds[candidates], kind="stable")[:MAX_LISTED_WORDS]]
    ]
