"""The invariants of the configs, checked from the stored text. This module imports nothing from the package."""

import functools
from collections import Counter, defaultdict
from itertools import chain

import pyarrow.parquet as pq
import spacy

from support.corpora import list_split_files, read_manifest

PAPER_EXAMPLES = set(
    """and or but if while although the a some most every which you she i it me at on out over that up with
    my your his her its 's our their can should""".split()
)
IRREGULAR = [("mouse", "mice"), ("knife", "knives"), ("child", "children"), ("woman", "women"), ("person", "people")]

load_english = functools.cache(lambda: spacy.blank("en"))


@functools.cache
def extract_words(text):
    return tuple(token.lower_ for token in load_english().tokenizer(text) if not token.is_punct and not token.is_space)


def list_inflections(word):
    forms = {word, *chain.from_iterable(pair for pair in IRREGULAR if word in pair)}
    if len(word) > 2:
        forms |= {word + suffix for suffix in ("s", "es", "ed", "ing")}
        forms |= {word[:-1] + "ies"} if word.endswith("y") else set()
    for suffix, base in (("s", ""), ("ies", "y"), ("ing", ""), ("ed", "")):
        if word.endswith(suffix) and len(word) - len(suffix) > 2:
            forms.add(word.removesuffix(suffix) + base)
    return forms


def read_splits(directory, config, *extra_columns):
    """Return each split's rows as tuples of id, image, type, words and `extra_columns`."""
    splits = {}
    for split, path in list_split_files(directory, config).items():
        table = pq.read_table(
            path, columns=["question_id", "image_id", "question_type", "question", "answer", *extra_columns]
        )
        columns = zip(*(column.to_pylist() for column in table.columns), strict=True)
        splits[split] = [
            (question_id, image, question_type, extract_words(question) + extract_words(answer), *rest)
            for question_id, image, question_type, question, answer, *rest in columns
        ]
    return splits


def read_type_words(directory, config="zero_shot"):
    return read_manifest(directory)["configs"][config]["types"]


def get_held_out_words(type_words):
    return {*type_words["validation"], *type_words["test"]}


def check_invariants(directory):
    source, records = (
        list(chain.from_iterable(read_splits(directory, "standard").values())),
        read_manifest(directory)["configs"],
    )
    for config in {"zero_shot", "zero_shot_strict"} & set(records):
        check_config(
            source,
            read_splits(directory, config, "held_out_words"),
            records[config]["types"],
            config.endswith("strict"),
        )
    if "paired_seen" in records:
        seen, unseen = (read_splits(directory, config, "held_out_words") for config in ("paired_seen", "paired_unseen"))
        check_pair(source, seen, unseen, set(records["paired_unseen"]["words"]))


def check_pair(source, seen, unseen, held_out):
    assert (seen["validation"], seen["test"]) == (unseen["validation"], unseen["test"])
    assert held_out and not held_out & PAPER_EXAMPLES
    for splits in (seen, unseen):
        rows = list(chain.from_iterable(splits.values()))
        assert len({row[0] for row in rows}) == len(rows) and {row[:4] for row in rows} <= set(source)
        assert all(row[4] == sorted(held_out.intersection(row[3])) for row in rows)
    inflections = set().union(*map(list_inflections, held_out))
    assert inflections.isdisjoint(chain.from_iterable(row[3] for row in unseen["train"] + unseen["validation"]))

    train, validation, test = ({row[1] for row in seen[split] + unseen[split]} for split in seen)
    assert not (train & validation or train & test or validation & test)
    assert abs(len(test) - 0.3 * len({row[1] for row in source})) <= 1
    assert {row[:4] for row in seen["test"]} == {row for row in source if row[1] in test}
    sizes = Counter(row[2] for row in unseen["train"])
    assert Counter(row[2] for row in seen["train"]) == sizes
    restored_rows = [row for row in seen["train"] if row[4]]
    assert {row[:4] for row in unseen["train"] + restored_rows} == {row for row in source if row[1] in train}
    assert all(
        4 * count <= sizes[question_type] + count
        for question_type, count in Counter(row[2] for row in restored_rows).items()
    )
    word_row_counts = Counter(word for row in restored_rows for word in row[4])
    assert max(word_row_counts.values()) <= max(3, 0.01 * (sizes.total() + len(restored_rows)))


def check_config(source, splits, types, strict):
    train, validation, test = splits.values()
    assert train and validation and test
    used = [row[:4] for row in train + validation + test]
    assert len({row[0] for row in used}) == len(used)
    assert set(used) <= set(source)

    def get_scope(question_type):
        return None if strict else question_type

    partitions = {"validation": defaultdict(set), "test": defaultdict(set)}
    for question_type, record in types.items():
        for split, partition in partitions.items():
            partition[get_scope(question_type)] |= set(record[split])
    trained = defaultdict(set)
    for _, _, question_type, words, held_out in train:
        trained[get_scope(question_type)].update(words)
        assert held_out == []
    for key in map(get_scope, types):
        assert not partitions["validation"][key] & partitions["test"][key]
        held_out = partitions["validation"][key] | partitions["test"][key]
        assert not held_out & PAPER_EXAMPLES
        assert not trained[key] & (set().union(*map(list_inflections, held_out)) if strict else held_out)
    for split, other in (("validation", "test"), ("test", "validation")):
        for _, _, question_type, words, held_out in splits[split]:
            assert held_out and held_out == sorted(partitions[split][get_scope(question_type)].intersection(words))
            assert partitions[other][get_scope(question_type)].isdisjoint(words)

    images = {split: {row[1] for row in rows} for split, rows in splits.items()}
    assert not images["train"] & (images["validation"] | images["test"])
    assert not (strict and images["validation"] & images["test"])
    training, evaluated = Counter(row[2] for row in train), Counter(row[2] for row in validation + test)
    assert training == {question_type: round(count * 7 / 3) for question_type, count in evaluated.items()}

    if not strict:  # the rare words are exactly those at or below the threshold
        counts = defaultdict(Counter)
        for (question_type, words), repeats in Counter(row[2:] for row in source).items():
            for word in words:
                counts[question_type][word] += repeats
        for question_type, record in types.items():
            rare = {word for word, count in counts[question_type].items() if count <= record["threshold"]}
            assert rare == {*record["validation"], *record["test"], *record["function_words"]}
