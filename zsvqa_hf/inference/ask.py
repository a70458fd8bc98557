"""Answering one question about one image with a trained run."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import cast

import numpy as np

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import to_path
from zsvqa_hf.io.images import open_rgb
from zsvqa_hf.models.classifier import Classifier
from zsvqa_hf.models.trained import TrainedModel
from zsvqa_hf.models.vlm import VlmRecipe
from zsvqa_hf.runs import WEIGHTS_NAME, Run
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.inference import AskSpec
from zsvqa_hf.specs.training import Model
from zsvqa_hf.text.tokens import load_blank_tokenizer, normalize_token

MAX_QUESTION_CHARACTERS = 2000


@dataclass(frozen=True)
class Answer:
    """A candidate answer. `unseen` is true if no training row has this answer."""

    answer: str
    probability: float
    unseen: bool


@dataclass(frozen=True)
class Reply:
    """The result of `ask`.

    Attributes:
        answers: The model's prediction, followed by the most probable alternatives.
        words: The tokens of the question.
        unseen_words: Those of `words` that occur in no training question.
    """

    answers: list[Answer]
    words: list[str]
    unseen_words: list[str]


@accept_fields(AskSpec)
def ask(spec: AskSpec) -> Reply:
    """Answer one question about one image with a trained run.

    The most recently used run stays loaded, so further calls are fast.

    Args:
        spec: The caller passes the fields of `AskSpec` as arguments.

    Returns:
        The `top` most probable answers, and the question's words.

    Raises:
        ZsvqaError: The run or the image cannot be read, or the question is too long or has no words.
    """
    question, top = spec.question, spec.top
    if len(question) > MAX_QUESTION_CHARACTERS:
        raise ZsvqaError(
            f"The question has {len(question):,} characters. Shorten it to at most {MAX_QUESTION_CHARACTERS:,}."
        )
    run = Run.open(spec.run)
    words = [
        word
        for word in map(normalize_token, load_blank_tokenizer(run.record.data.language)(question))
        if word is not None
    ]
    if not words:
        raise ZsvqaError(f"The question {question!r} has no words. Pass one such as 'What color is the bus?'.")

    source = to_path(spec.image) if isinstance(spec.image, str | PathLike) else spec.image
    image = open_rgb(source)  # at full resolution, so that a file and its PIL image give the same result
    model = _load_model(run.root.resolve(), run.get_file(WEIGHTS_NAME).stat().st_ctime_ns, cast(Hashable, spec.code))
    recipe = model.recipe
    if isinstance(recipe, VlmRecipe):
        top_answers = recipe.predict_top(image, question, top)
    else:
        assert isinstance(recipe, Classifier)
        probabilities, candidates = model.compute_probabilities(image, question, words), recipe.vocabulary.candidates
        top_answers = [
            (candidates[i], float(probabilities[i])) for i in np.argsort(-probabilities, kind="stable")[:top]
        ]

    training_answers, training_words = set(recipe.vocabulary.answers), set(recipe.vocabulary.words)
    return Reply(
        answers=[
            Answer(answer, probability, unseen=answer not in training_answers) for answer, probability in top_answers
        ],
        words=words,
        unseen_words=[word for word in dict.fromkeys(words) if word not in training_words],
    )


@lru_cache(maxsize=1)
def _load_model(directory: Path, weights_ctime_ns: int, code: Model | None) -> TrainedModel:
    """Load a run. `weights_ctime_ns` is only a cache key, which invalidates a run that was trained further."""
    return TrainedModel.load(directory, code=code)
