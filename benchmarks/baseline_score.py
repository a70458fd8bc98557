"""The baselines of score.py: per-question scoring loops, like the published TDIUC and VQA scripts.

python baseline_score.py tdiuc ANNOTATIONS PREDICTIONS ANSWERKEY
python baseline_score.py vqa ANNOTATIONS PREDICTIONS
"""

import csv
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

NUMBERS = {word: str(n) for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}
PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
THOUSANDS, PERIOD = re.compile(r"\d,\d"), re.compile(r"\.(?!\d)")


def score_tdiuc(annotations: list[Any], predicted: dict[int, str], answerkey: str) -> float:
    from scipy import stats

    answer_indices = dict(csv.reader(Path(answerkey).read_text().splitlines()))
    example_scores: dict[str, dict[int, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for row in annotations:
        reference_index = int(answer_indices.get(row["answers"][0]["answer"], -1))
        example_scores[row["question_type"]][reference_index].append(
            int(answer_indices.get(predicted[row["question_id"]], -2)) == reference_index
        )
    by_type = [
        [score for answer_scores in answers.values() for score in answer_scores] for answers in example_scores.values()
    ]
    for accuracies in (
        list(map(fmean, by_type)),
        [fmean(map(fmean, answers.values())) for answers in example_scores.values()],
    ):
        print(100 * fmean(accuracies), 100 * stats.hmean(accuracies))
    return 100 * sum(map(sum, by_type)) / len(annotations)


def normalize(answer: str) -> str:
    text = answer
    for symbol in PUNCTUATION:
        should_delete = f"{symbol} " in answer or f" {symbol}" in answer or re.search(THOUSANDS, answer)
        text = text.replace(symbol, "" if should_delete else " ")
    words = PERIOD.sub("", text).lower().split()
    return " ".join(NUMBERS.get(word, word) for word in words if word not in ("a", "an", "the"))


def score_vqa(annotations: list[Any], predicted: dict[int, str]) -> float:
    scores = []
    for row in annotations:
        answer, references = (
            predicted[row["question_id"]].strip(),
            [entry["answer"].strip() for entry in row["answers"]],
        )
        if len(set(references)) > 1:
            answer, references = normalize(answer), list(map(normalize, references))
        subsets = (references[:index] + references[index + 1 :] for index in range(len(references)))
        scores.append(fmean(min(1, subset.count(answer) / 3) for subset in subsets))
    return 100 * fmean(scores)


def main(measure: str, annotations: str, predictions: str, *answerkey: str) -> None:
    annotation_rows = json.loads(Path(annotations).read_text())["annotations"]
    predicted = {row["question_id"]: row["answer"] for row in json.loads(Path(predictions).read_text())}
    print(
        score_tdiuc(annotation_rows, predicted, *answerkey)
        if measure == "tdiuc"
        else score_vqa(annotation_rows, predicted)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
