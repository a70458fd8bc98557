"""The record that defines a split family, its parameters, and the spec of one of its configs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from zsvqa_hf.splits.config import Assignment, SplitConfig, TokenizedCorpus
    from zsvqa_hf.splits.thresholds import Thresholds

ONLY_CONDITION = ""  # the condition of a family that has just one

WordList = tuple[tuple[str, ...], ...]  # the words of each concept


@dataclass(frozen=True, kw_only=True)
class SplitParameters:
    """The inputs, apart from the rows and the tagger, that determine the splits.

    Attributes:
        seed: The seed of the held-out words and of the sampling.
        thresholds: The maximum count of a rare word in each question type, or the name of a preset.
        fold_count: The number of word folds. None builds no folds.
        held_out_words: The concepts that replace the candidate words of the pairs and the folds.
    """

    seed: int = 0
    thresholds: "Thresholds" = "default"
    fold_count: int | None = None
    held_out_words: WordList | None = None


DEFAULT_PARAMETERS = SplitParameters()


@dataclass(frozen=True)
class SplitSpec:
    """Identifies one config: a condition of a family, under given parameters."""

    family: str
    parameters: SplitParameters = DEFAULT_PARAMETERS
    condition: str = ONLY_CONDITION

    @property
    def config_name(self) -> str:
        return self.family if self.condition == ONLY_CONDITION else f"{self.family}_{self.condition}"


@dataclass(frozen=True, kw_only=True)
class SplitFamily:
    """A splitting method. Each of its conditions, such as seen and unseen, is one config.

    Attributes:
        list_conditions: Returns the conditions for the parameters, in order. A condition has no underscore.
        find_config: Returns a condition's config, or None if no parameters define that condition. It takes no
            parameters, because a stored dataset is read by config name.
        assign: Returns the assignment of every condition for `corpus.parameters`, or raises `InsufficientDataError`.
        unseen_condition: The condition whose training split lacks the held-out words, if all conditions share them.
            None if each condition holds out its own.
    """

    list_conditions: Callable[[SplitParameters], Sequence[str]]
    find_config: "Callable[[str], SplitConfig | None]"
    assign: "Callable[[TokenizedCorpus], Mapping[str, Assignment]]"
    unseen_condition: str | None = None

    @classmethod
    def from_config(cls, config: "SplitConfig", assign: "Callable[[TokenizedCorpus], Assignment]") -> Self:
        """Create a family with a single condition."""
        return cls(
            list_conditions=lambda parameters: [ONLY_CONDITION],
            find_config={ONLY_CONDITION: config}.get,
            assign=lambda corpus: {ONLY_CONDITION: assign(corpus)},
        )
