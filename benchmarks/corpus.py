"""Write a synthetic corpus with TDIUC's layout, size and statistics, using pseudowords and random answers.

python benchmarks/corpus.py OUTPUT_DIRECTORY [--scale 1] [--seed 0]
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np


class QuestionType(NamedTuple):
    """The threshold and the rare word and row counts are from Tables 2 and 3 of Zekrallah, Hassanin and Mahmoud."""

    question_count: int
    threshold: int  # a rare word occurs at most this often
    rare_word_count: int
    rare_row_count: int
    answers: str | int  # the answers, or the number of words to draw as answers
    templates: str  # separated by "|". {0} is drawn from a long-tailed distribution, and {1} is a common word


NUMBERS = "two one three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen zero"
COLORS = "white black blue brown red green gray yellow orange pink purple silver beige gold tan teal"
TYPES = {
    "object_presence": QuestionType(
        657_134, 2000, 180, 61_700, "yes no", "Is there a {0} in the image?|Does the photo have any {0}?"
    ),
    "absurd": QuestionType(
        366_654, 500, 1137, 108_000, "doesnotapply", "What color is that {0}?|What is the {0} by the {1}?|Who has {0}?"
    ),
    "color": QuestionType(
        195_564, 65, 6008, 48_500, COLORS, "What is the color of the {0}?|What color is the {0} on this {1}?"
    ),
    "counting": QuestionType(
        164_762, 100, 4099, 21_000, NUMBERS, "How many {0} are in the picture?|How many {0} does the {1} have?"
    ),
    "object_recognition": QuestionType(
        93_555, 120, 1477, 6200, 300, "What type of {0} is pictured?|Which {0} stands next to the {1}?"
    ),
    "scene_recognition": QuestionType(66_706, 75, 451, 2200, 80, "Where is this {0}?|What kind of {0} is shown?"),
    "positional_reasoning": QuestionType(
        38_326, 20, 3149, 7500, 850, "What is in front of the {0}?|What lies between the {0} and the {1}?"
    ),
    "sport_recognition": QuestionType(31_644, 30, 522, 2200, 12, "What game uses this {0}?|What does the {0} play?"),
    "attribute": QuestionType(
        28_676, 30, 2642, 8600, 500, "What material is the {0}?|What pattern is on the {1}'s {0}?"
    ),
    "activity_recognition": QuestionType(8530, 10, 627, 1000, 12, "What are the {0} doing?|What does a {0} do here?"),
    "sentiment_understanding": QuestionType(2095, 3, 477, 300, 40, "What mood is the {0} in?|Does the {0} look calm?"),
    "utility_affordance": QuestionType(521, 1, 543, 160, 80, "What is a {0} good for?|What could hold the {0}?"),
}
IMAGE_COUNTS = {"train": 113_830, "val": 53_607}
COMMON_WORDS = """man woman person dog cat table shirt bus train car sky wall plate bed chair boy girl horse plane bird
    sign water grass tree pizza truck boat floor building bench kite ball cake phone laptop umbrella bear giraffe zebra
    elephant cow sheep clock vase bowl cup bottle couch toilet sink window door hat jacket bike road fence flower towel
    """.split()
VOCABULARY_SIZE = 9000
ANSWER_POOL_SIZE = 2800  # gives about as many distinct answers as TDIUC's answer key has
_ROWS_PER_WRITE = 100_000


class Rows(NamedTuple):
    """Columns of equal length."""

    question_type: np.ndarray
    question: np.ndarray
    answer: np.ndarray
    image_id: np.ndarray


def generate_vocabulary(rng: np.random.Generator, size: int = VOCABULARY_SIZE) -> np.ndarray:
    """Return English nouns, then pseudowords, by decreasing frequency. One word in six is the plural of another."""
    syllables = ["".join(letters) for letters in product("b c d f g l m n p r t v br cl st tr".split(), "aeiou")]
    endings = "n t l ck nd tion ment ter ling let".split()
    pseudowords = rng.permutation(["".join(parts) for parts in product(syllables, syllables, endings)])
    words = np.array([*COMMON_WORDS, *pseudowords[: size - len(COMMON_WORDS)].tolist()], object)
    plurals = np.arange(len(COMMON_WORDS) // 6 * 6 + 11, size, 6)
    words[plurals] = words[plurals // 6 * 3] + "s"
    return words


def compute_zipf_probabilities(size: int, exponent: float = 1, offset: float = 3) -> np.ndarray:
    """Return the probability of each rank under the Zipf-Mandelbrot law."""
    weights = (np.arange(size) + offset) ** -float(exponent)
    return weights / weights.sum()


def _fit_word_distribution(question_type: QuestionType) -> np.ndarray:
    """Return the word distribution that best reproduces the type's rare word and row counts at full size."""

    def compute_error(probabilities: np.ndarray) -> float:
        counts = question_type.question_count * probabilities
        rare = counts[counts <= question_type.threshold]
        words = -np.expm1(-rare).sum()  # the expected number that are drawn at least once
        return abs(rare.sum() / question_type.rare_row_count - 1) + abs(words / question_type.rare_word_count - 1) / 2

    sizes = [min(VOCABULARY_SIZE, round(question_type.rare_word_count * factor)) for factor in (1.1, 1.4, 2)]
    return min(
        (compute_zipf_probabilities(*shape) for shape in product(sizes, np.arange(0.6, 3, 0.1), (2, 5, 12, 30))),
        key=compute_error,
    )


def generate(scale: float = 1, seed: int = 0) -> Rows:
    """Generate `scale` times TDIUC's number of images and of questions per type, in random order."""
    rng = np.random.default_rng(seed)
    words, parts = generate_vocabulary(rng), []

    def sample_ranking(size: int) -> np.ndarray:
        """Return `size` words in a perturbed frequency order, so that the types' rankings differ."""
        return words[np.argsort((20 + np.arange(len(words))) * rng.lognormal(size=len(words)))[:size]]

    for name, question_type in TYPES.items():
        count = max(1, round(question_type.question_count * scale))
        probabilities, templates = _fit_word_distribution(question_type), question_type.templates.split("|")
        pool = rng.permutation(words[:ANSWER_POOL_SIZE])
        answers = (
            question_type.answers.split() if isinstance(question_type.answers, str) else pool[: question_type.answers]
        )
        slots = zip(
            rng.choice(np.array(templates, object), count),
            rng.choice(sample_ranking(len(probabilities)), count, p=probabilities),
            rng.choice(sample_ranking(150), count, p=compute_zipf_probabilities(150, offset=30)),
            strict=True,
        )
        questions = np.array([template.format(first, second) for template, first, second in slots], object)
        sampled_answers = rng.choice(np.array(answers, object), count, p=compute_zipf_probabilities(len(answers)))
        parts.append((np.repeat(np.array([name], object), count), questions, sampled_answers))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = rng.permutation(len(columns[0]))
    image_count = max(2, round(sum(IMAGE_COUNTS.values()) * scale))  # ten questions per image on average
    image_weights = rng.lognormal(sigma=0.65, size=image_count)
    image_ids = 1 + rng.choice(image_count, len(order), p=image_weights / image_weights.sum())
    return Rows(*(column[order] for column in columns), image_ids)


def write_corpus(directory: Path, scale: float = 1, seed: int = 0) -> None:
    """Write TDIUC's four JSON files, `answerkey.csv`, and the marker file that labels the data as synthetic."""
    rows = generate(scale, seed)
    in_train = rows.image_id <= rows.image_id.max() * IMAGE_COUNTS["train"] / sum(IMAGE_COUNTS.values())

    def serialize_records(row_indices: np.ndarray, template: str) -> Iterator[str]:  # no text needs JSON escaping
        for start in range(0, len(row_indices), _ROWS_PER_WRITE):
            batch = row_indices[start : start + _ROWS_PER_WRITE]
            values = zip((10_000_000 + batch).tolist(), *(column[batch].tolist() for column in rows), strict=True)
            yield (", " if start else "") + ", ".join(template.format(*row) for row in values)

    question = '{{"image_id": {4}, "question": "{2}", "question_id": {0}}}'
    annotation = (
        '{{"question_type": "{1}", "image_id": {4}, "ans_source": "generation", '
        '"answers": [{{"answer": "{3}", "answer_confidence": "yes", "answer_id": 1}}], "question_id": {0}}}'
    )
    for split, row_indices in (("train", np.flatnonzero(in_train)), ("val", np.flatnonzero(~in_train))):
        for path, key, template in (
            (directory / f"Questions/OpenEnded_mscoco_{split}2014_questions.json", "questions", question),
            (directory / f"Annotations/mscoco_{split}2014_annotations.json", "annotations", annotation),
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w") as file:
                file.write(f'{{"{key}": [')
                file.writelines(serialize_records(row_indices, template))
                file.write("]}")
    answers = sorted(set(rows.answer))
    (directory / "answerkey.csv").write_text("".join(f"{answer},{number}\n" for number, answer in enumerate(answers)))
    (directory / "SYNTHETIC.txt").write_text("Made-up questions with random answers, for benchmarks.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="as a multiple of TDIUC's size")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_corpus(args.output_directory, args.scale, args.seed)
