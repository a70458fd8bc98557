"""One estimator for word folds and pairs, on arrays: a weighted mean of observations, and its variance.

A condition is one training set. An observation is a test row and a condition that holds out one of its words. Its
unseen score is that condition's, and its seen score is the mean over the conditions that hold out none of the row's
words. A pair is the case of two conditions, one of which holds out nothing.

The variance is clustered by image and by word (Cameron, Gelbach and Miller, 2011). That already covers training noise
that is independent between words. Noise that shifts a whole run is estimated separately, and added.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zsvqa_hf.io.columns import factorize

NO_WORD = -1  # the word of a control observation

# If all of n observations agree, the residuals vanish. This many images' weight is then the standard error, which gives
# about the exact binomial limit of 3 / n.
_MIN_ERROR_IN_IMAGES = 1.5


@dataclass(frozen=True)
class Design:
    """The observations. Each array has one item for each."""

    row: np.ndarray
    condition: np.ndarray  # the one that gives the unseen score
    is_seen: np.ndarray  # [condition, observation]: the conditions that give the seen score
    word: np.ndarray  # the cluster
    image: np.ndarray
    weight: np.ndarray  # differs between question types in a sample

    @cached_property
    def control(self) -> np.ndarray:
        """The observations on rows without a held-out word. Only a pair has them."""
        return np.flatnonzero(self.word == NO_WORD)

    @cached_property
    def is_pair(self) -> bool:
        return len(self.is_seen) == 2 and not (self.condition == 0).any()


@dataclass(frozen=True)
class ModelScores:
    """One model's scores in percent: for each condition, an array [seed, row]."""

    design: Design
    conditions: Sequence[np.ndarray]

    @cached_property
    def means(self) -> np.ndarray:
        """[condition, observation]: the mean over seeds."""
        return np.array([scores.mean(0)[self.design.row] for scores in self.conditions])

    @cached_property
    def seen(self) -> np.ndarray:
        return (self.means * self.design.is_seen).sum(0) / self.design.is_seen.sum(0)

    @cached_property
    def unseen(self) -> np.ndarray:
        return self.means[self.design.condition, np.arange(len(self.design.row))]


class Term(NamedTuple):
    """A model's part in a statistic. A cost has the coefficients 1 and -1, and unseen accuracy 0 and 1."""

    scores: ModelScores
    seen: float
    unseen: float


class Estimate(NamedTuple):
    value: float
    interval: list[float]  # 95%
    p: float  # two-sided, against zero


class _Variance(NamedTuple):
    value: float
    uncertainty: float = (
        0.0  # its term in the Welch-Satterthwaite formula: a variance squared, over its degrees of freedom
    )


def estimate_mean(terms: Sequence[Term], group: np.ndarray, *, net_of_control: bool = False) -> Estimate:
    """Estimate the mean of the sum of `terms` over a group of observations.

    Args:
        terms: The models, which share one design, with their coefficients.
        group: The indices of at least one observation.
        net_of_control: Subtract the same mean over the control observations of a pair.
    """
    from scipy.special import stdtr, stdtrit  # slow to import

    design = terms[0].scores.design
    sample = _Sample(design, [group, design.control] if net_of_control else [group])
    values = np.sum([seen * scores.seen + unseen * scores.unseen for scores, seen, unseen in terms], axis=0)
    values = values[sample.indices]
    value = float(sample.weights @ values)

    parts = [sample.compute_clustered_variance(values)]
    if design.is_pair:
        parts += [_estimate_pair_noise(term, sample) for term in terms]
    else:
        parts.append(_estimate_fold_noise(terms, sample))
    variance, uncertainty = map(sum, zip(*parts, strict=True))
    error = np.sqrt(max(variance, (100 * _MIN_ERROR_IN_IMAGES * sample.image_share) ** 2))
    degrees_of_freedom = max(error**4 / max(uncertainty, 1e-12 * error**4), 1)
    margin = stdtrit(degrees_of_freedom, 0.975) * error
    limit = 100.0 * len(sample.parts) * sum(max(abs(term.seen), abs(term.unseen)) for term in terms)
    interval = np.clip([value - margin, value + margin], -limit, limit).tolist()
    return Estimate(value, interval, float(2 * stdtr(degrees_of_freedom, -abs(value) / error)))


class _Sample:
    """The observations of one group, or of a group and the control, whose weights are negative."""

    def __init__(self, design: Design, groups: list[np.ndarray]) -> None:
        self.design, self.indices = design, np.concatenate(groups)
        offsets = np.cumsum([0, *map(len, groups)])
        self.parts = list(map(slice, offsets, offsets[1:]))
        self.shares = np.concatenate([design.weight[group] / design.weight[group].sum() for group in groups])
        self.weights = np.where(np.arange(len(self.shares)) < len(groups[0]), self.shares, -self.shares)
        self.images, words = factorize(design.image[self.indices])[1], design.word[self.indices]
        # Without a word, or with the group's only word, an observation is clustered by its image alone.
        has_word = (words != NO_WORD) & (np.ptp(design.word[groups[0]]) > 0)
        self.words = factorize(np.where(has_word, words, words.max() + 1 + self.images))[1]
        self.image_share = float((np.bincount(self.images[self.parts[0]], self.shares[self.parts[0]]) ** 2).sum())

    def center(self, values: np.ndarray) -> np.ndarray:
        """Return each observation's weighted residual from the mean of its group."""
        means = [np.full(part.stop - part.start, self.shares[part] @ values[part]) for part in self.parts]
        return self.weights * (values - np.concatenate(means))

    def sum_squares(self, clusters: np.ndarray, residuals: np.ndarray) -> float:
        """Return the one-way clustered variance, corrected for each cluster's leverage on the mean."""
        shares = np.bincount(clusters, self.shares).clip(max=1)
        shrinkage = np.maximum(1 - 2 * shares + (shares**2).sum(), 1e-9)  # of a residual, under random effects
        return float((np.bincount(clusters, residuals) ** 2 / shrinkage).sum())

    def compute_clustered_variance(self, values: np.ndarray) -> _Variance:
        residuals = self.center(values)
        cells = np.unique(self.words * np.int64(len(self.images)) + self.images, return_inverse=True)[1]
        by_image, by_word, by_cell = (self.sum_squares(ids, residuals) for ids in (self.images, self.words, cells))
        variance = by_word + max(by_image - by_cell, 0)
        # The effective number of words for a fourth moment: a few frequent words leave few degrees of freedom.
        word_count = (np.bincount(self.words[self.parts[0]], self.shares[self.parts[0]]) ** 4).sum() ** (-1 / 3)
        return _Variance(variance, by_word**2 / max(word_count - 1, 1))


def _estimate_fold_noise(terms: Sequence[Term], sample: _Sample) -> _Variance:
    """Return the variance between folds that the words do not explain."""
    folds = factorize(sample.design.condition[sample.indices])[1]
    if not (degrees_of_freedom := int(folds.max())):
        return _Variance(0)
    is_seen, values = sample.design.is_seen[:, sample.indices], np.zeros(len(folds))
    for scores, seen, unseen in terms:
        values += seen * scores.seen[sample.indices] + unseen * scores.unseen[sample.indices]
        if seen:  # a run that is better on all rows cancels in a cost, because it is also a seen condition
            deviations = (scores.means[:, sample.indices] - scores.seen[sample.indices]) * is_seen
            shifts = deviations.sum(1) / np.maximum(is_seen.sum(1), 1)
            values -= (
                seen * (shifts @ is_seen) / is_seen.sum(0) + unseen * shifts[sample.design.condition[sample.indices]]
            )
    residuals = sample.center(values)
    total = sample.sum_squares(folds, residuals)
    excess = max(total - sample.sum_squares(sample.words, residuals), 0)
    return _Variance(excess, excess * total / degrees_of_freedom)


def _estimate_pair_noise(term: Term, sample: _Sample) -> _Variance:
    """Return the variance between seeds that the words and images do not explain."""
    design, conditions = sample.design, term.scores.conditions
    run_weight = sum(c**2 / len(scores) for c, scores in zip((term.seen, term.unseen), conditions, strict=True))
    if repeated := [scores[:, design.row[sample.indices]] for scores in conditions if len(scores) > 1]:
        deviations = np.concatenate([scores - scores.mean(0) for scores in repeated]) * sample.weights
        degrees_of_freedom = len(deviations) - len(repeated)
        total = (deviations.sum(1) ** 2).sum()
        explained = sum((np.bincount(sample.words, seed) ** 2).sum() for seed in deviations)
        excess = run_weight * max(total - explained, 0) / degrees_of_freedom
        return _Variance(excess, (run_weight * total / degrees_of_freedom) ** 2 / degrees_of_freedom)

    # With one seed, the control shows the shift between the two runs. It cancels in a net cost.
    if not len(design.control) or (design.word[sample.indices] == NO_WORD).any():
        return _Variance(0)
    control = _Sample(design, [design.control])
    costs = (term.scores.seen - term.scores.unseen)[design.control]
    shift = float(control.weights @ costs) ** 2
    if term.seen:
        return _Variance(shift)  # the cost contains this very shift
    return _Variance(shift / 2, (shift / 2) ** 2)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjustment of `p_values`, in their order."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted.tolist()
