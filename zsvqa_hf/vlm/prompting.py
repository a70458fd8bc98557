"""The prompt and the completion of a vision-language model. This module imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.progress import split_batches
from zsvqa_hf.specs.base import COUNT
from zsvqa_hf.specs.training import DEFAULT_MAX_NEW_TOKENS
from zsvqa_hf.text.matching import ABSURD_ANSWER, normalize_default

PLACEHOLDER = "{question}"
_ABSURD_INSTRUCTION = 'If the question is about something that is not in the picture, answer "does not apply".\n'
_WORD_PROMPT = "Question: {question}\nAnswer with a single word."
_PHRASE_PROMPT = "Question: {question}\nAnswer with a single word or a short phrase."
_MAX_MULTIWORD_FRACTION = 0.05  # of the answers, for the prompt to request a single word

# TDIUC's prompt. As a `Generation`'s prompt, it means that none was chosen, so `derive_prompt` replaces it.
DEFAULT_PROMPT = _ABSURD_INSTRUCTION + _WORD_PROMPT
BATCH_SIZE = 8

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Generation:
    """How a vision-language model is prompted and decoded.

    Attributes:
        prompt: The prompt template, which must contain `{question}`.
        max_new_tokens: The maximum length of a completion.
        processor_options: Keyword arguments of `AutoProcessor.from_pretrained`.
    """

    prompt: str = DEFAULT_PROMPT
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    processor_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if PLACEHOLDER not in self.prompt:
            raise ZsvqaError(
                f"The prompt {self.prompt!r} has no {PLACEHOLDER}. Put that at the position of the question."
            )
        COUNT.validate("max_new_tokens", self.max_new_tokens)

    def format_prompt(self, question: str) -> str:
        """Return the prompt for `question`."""
        return self.prompt.replace(PLACEHOLDER, question)


class Completion(NamedTuple):
    text: str
    truncated: bool = False  # generation stopped at `max_new_tokens`


def derive_prompt(training_answers: Iterable[str]) -> str:
    """Return the default prompt for a dataset.

    It offers "does not apply" only if that is a training answer, and allows a short phrase if more than 5% of the
    training answers have several words.

    Args:
        training_answers: The answer of each training row, with repetitions.

    Returns:
        A prompt template that contains `{question}`.
    """
    row_counts: Counter[str] = Counter()
    for answer, row_count in Counter(training_answers).items():
        row_counts[ABSURD_ANSWER if normalize_default(answer) == ABSURD_ANSWER else answer] += row_count
    multiword_count = sum(row_count for answer, row_count in row_counts.items() if len(answer.split()) > 1)
    prompt = _PHRASE_PROMPT if multiword_count > _MAX_MULTIWORD_FRACTION * row_counts.total() else _WORD_PROMPT
    return _ABSURD_INSTRUCTION + prompt if ABSURD_ANSWER in row_counts else prompt


def group_indices(keys: Iterable[K]) -> dict[K, list[int]]:
    """Return the indices of each distinct key, with the keys in order of first occurrence."""
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return indices


def batch_by_image(images: Iterable[Hashable], batch_size: int) -> list[list[int]]:
    """Split the row indices into batches, in which the rows of one image are adjacent."""
    return split_batches(list(chain.from_iterable(group_indices(images).values())), batch_size)
