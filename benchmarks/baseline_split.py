"""The baseline for `prepare`: the published split in pure Python and spaCy. It builds one config and writes nothing.

python benchmarks/baseline_split.py TDIUC_DIRECTORY
"""

import json
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import spacy
from corpus import TYPES

FUNCTION_TAGS = frozenset("CC DT IN MD PDT POS PRP PRP$ RP TO WDT WP$".split())


class Row(NamedTuple):
    image_id: int
    question: str
    answer: str


def read_rows_by_type(directory: Path) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for questions_path, annotations_path in zip(
        *(sorted((directory / part).iterdir()) for part in ("Questions", "Annotations")), strict=True
    ):
        questions = {
            record["question_id"]: record["question"] for record in json.loads(questions_path.read_bytes())["questions"]
        }
        for record in json.loads(annotations_path.read_bytes())["annotations"]:
            row = Row(record["image_id"], questions[record["question_id"]], record["answers"][0]["answer"])
            rows[record["question_type"]].append(row)
    return rows


def extract_content_words(texts: set[str]) -> dict[str, list[str]]:
    """Tag each distinct text once, with the other pipeline components disabled."""
    nlp = spacy.load("en_core_web_sm", enable=["tok2vec", "tagger"])
    return {
        doc.text: [token.lower_ for token in doc if not (token.is_punct or token.tag_ in FUNCTION_TAGS)]
        for doc in nlp.pipe(texts, batch_size=1000)
    }


def split_rows(rows: dict[str, list[Row]]) -> dict[str, list[Row]]:
    words = extract_content_words(
        {text for group in rows.values() for row in group for text in (row.question, row.answer)}
    )
    rng, splits = random.Random(0), defaultdict(list)
    for name, group in rows.items():
        counts = Counter(word for row in group for word in words[row.question] + words[row.answer])
        word_partition = {
            word: rng.choice(("validation", "test")) for word in counts if counts[word] <= TYPES[name].threshold
        }
        for row in group:
            row_splits = {
                word_partition[word] for word in words[row.question] + words[row.answer] if word in word_partition
            } or {"train"}
            if len(row_splits) == 1:
                splits[row_splits.pop()].append(row)
    evaluation_image_ids = {row.image_id for row in splits["validation"] + splits["test"]}
    return {**splits, "train": [row for row in splits["train"] if row.image_id not in evaluation_image_ids]}


if __name__ == "__main__":
    print({name: len(rows) for name, rows in split_rows(read_rows_by_type(Path(sys.argv[1]))).items()})
