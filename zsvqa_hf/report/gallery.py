"""Held-out questions with their images and each model's prediction."""

import base64
import io
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.ids import locate_ids, normalize_ids
from zsvqa_hf.io.images import open_rgb
from zsvqa_hf.pages.page import render_template
from zsvqa_hf.report.records import Entry, group_by
from zsvqa_hf.report.results import Results
from zsvqa_hf.scoring.references import Sample
from zsvqa_hf.splits import CONFIGS, PAPER_CONFIG

_MAX_CARDS = 72  # for each config, divided among the types
_MAX_CARDS_PER_TYPE = 12
_THUMBNAIL_SIZE = 320
_COLUMNS = [
    "question_id",
    "image_id",
    "question_type",
    "question",
    "answer",
    "question_words",
    "answer_words",
    "held_out_words",
]


@dataclass(frozen=True)
class Answer:
    text: str
    score: float  # from 0 to 1; fractional only with several references


@dataclass(frozen=True)
class Card:
    question_id: int | str
    question_type: str
    question: Markup
    answer: Markup
    references: list[tuple[str, int]]  # with their counts, where the question has several
    image_url: str | None  # a data URL; empty if the image is unreadable, None if the dataset has no images
    answers: list[tuple[str, Answer, Answer | None]]  # label, unseen prediction, seen prediction


def render_gallery(results: Results) -> Markup:
    """Render cards for each scored split with unseen words, or else for the paper's split, without predictions."""
    prepared = results.prepared
    entries = [
        entry
        for entry in results.skip_later_folds(results.entries)
        if entry.references.held_out and not CONFIGS[entry.config].trains_on_held_out_words
    ]
    entries_by_split = group_by(
        sorted(entries, key=lambda entry: not entry.is_condition), lambda entry: (entry.config, entry.split)
    )
    conditions = {(entry.label, entry.split_label): cost.entries for cost in results.costs for entry in cost.entries}
    paths = prepared.image_paths() if prepared.manifest.has_images else None
    load_thumbnail = cache(lambda image_id: None if paths is None else _encode_thumbnail(paths.get(image_id)))
    cards_by_split = {}
    for (config, split), split_entries in (entries_by_split or {(PAPER_CONFIG, "test"): []}).items():
        rows = prepared.read(config, split, list(dict.fromkeys([*_COLUMNS, prepared.reference_column])))
        rows = _sample_rows(rows.filter(pc.greater(pc.list_value_length(rows["held_out_words"]), 0)), split_entries)
        ids = normalize_ids(rows["question_id"])
        model_answers = [
            (
                entry.label,
                _get_answers(entry, ids),
                _get_seen_answers(conditions.get((entry.label, entry.split_label), []), ids),
            )
            for entry in split_entries
        ]
        cards_by_split[f"{config} {split}"] = [
            Card(
                row["question_id"],
                row["question_type"],
                mark_words(row["question"], row["question_words"], row["held_out_words"]),
                mark_words(row["answer"], row["answer_words"], row["held_out_words"]),
                Counter(row["answers"]).most_common() if len(row.get("answers", ())) > 1 else [],
                load_thumbnail(row["image_id"]),
                [
                    (label, answers[index], seen_answers.get(index))
                    for label, answers, seen_answers in model_answers
                    if index in answers
                ],
            )
            for index, row in enumerate(rows.to_pylist())
        ]
    types = sorted({card.question_type for cards in cards_by_split.values() for card in cards})
    return render_template("zsvqa_hf.report", "gallery.html", cards_by_split=cards_by_split, types=types)


def _sample_rows(rows: pa.Table, entries: Sequence[Entry]) -> pa.Table:
    """Sample rows of each type by hash, from the smallest set of answered questions, and interleave the types."""
    ids = normalize_ids(rows["question_id"])
    smallest = min((entry.references.question_ids for entry in entries), key=len, default=ids)
    if not len(rows := rows.filter(locate_ids(ids, smallest) >= 0)):
        return rows
    per_type = min(max(_MAX_CARDS // len(rows["question_type"].unique()), 1), _MAX_CARDS_PER_TYPE)
    rows = rows.take(Sample(per_type).rows(rows["question_id"], rows["question_type"]))
    type_counts, order = Counter[str](), []
    for row, name in enumerate(rows["question_type"].to_pylist()):
        type_counts[name] += 1
        order.append((type_counts[name], name, row))
    return rows.take([row for *_, row in sorted(order)[:_MAX_CARDS]])


def _get_seen_answers(conditions: Sequence[Entry], ids: np.ndarray) -> dict[int, Answer]:
    """Return each question's prediction by a condition that was trained on all of its words."""
    answers = {}
    for entry in conditions:
        held_out, rows = entry.references.held_out, locate_ids(ids, entry.references.question_ids)
        for index, answer in _get_answers(entry, ids).items():
            if CONFIGS[entry.config].trains_on_held_out_words or not (held_out and held_out.words.lengths[rows[index]]):
                answers[index] = answer
    return answers


def _get_answers(entry: Entry, ids: np.ndarray) -> dict[int, Answer]:
    """Return the first seed's predictions by index in `ids`, omitting unanswered questions."""
    predictions, scores = entry.predictions[0].predictions, entry.predictions[0].example_scores.scores
    return {
        index: Answer(predictions.values[predictions.codes[row]] or "(no answer)", float(scores[row]))
        for index, row in enumerate(locate_ids(ids, entry.references.question_ids).tolist())
        if row >= 0
    }


def mark_words(text: str, words: Sequence[str], marked: Collection[str]) -> Markup:
    """Escape `text` and highlight the tokens in `marked`. `words` are its lower-case tokens, in order."""
    lower = text.lower()
    source_offsets = [index for index, letter in enumerate(text) for _ in letter.lower()] + [
        len(text)
    ]  # İ grows in lower case
    pieces, copied_until, cursor = [], 0, 0
    for word in words:
        if (offset := lower.find(word, cursor)) >= 0:
            cursor = offset + len(word)
            if word in marked:
                start, end = source_offsets[offset], source_offsets[cursor]
                pieces += [text[copied_until:start], Markup("<mark>{}</mark>").format(text[start:end])]
                copied_until = end
    return Markup().join([*pieces, text[copied_until:]])


def _encode_thumbnail(path: str | None) -> str:
    if path is None:
        return ""
    try:
        image = open_rgb(path, min_size=_THUMBNAIL_SIZE)
    except ZsvqaError:
        return ""
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.info.clear()  # a JPEG's comment would be embedded in the page
    output = io.BytesIO()
    image.save(output, "JPEG", quality=75)
    return f"data:image/jpeg;base64,{base64.b64encode(output.getvalue()).decode()}"
