"""Normalization of a source's rows before they are split."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError, format_count
from zsvqa_hf.sources.corpus import Corpus

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan", "Yi")
_UNSPACED = "".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS)
# A path that starts outside the dataset: at a root, a drive, a home directory or a parent directory.
_LOCAL_PATH = r"^([/\\~]|[A-Za-z]:[/\\]|\.\.[/\\]|file:)"


def is_unspaced(rows: pa.Table) -> np.ndarray:
    """Return the mask of rows in a script without spaces, where a sentence would be tokenized as one word.

    Such a row has at least as many of these characters as other words, so an English question may quote a sign.
    """
    is_ascii = pc.and_(pc.string_is_ascii(rows["question"]), pc.string_is_ascii(rows["answer"]))
    unspaced_mask, non_ascii_indices = np.zeros(len(rows), bool), np.flatnonzero(~is_ascii.to_numpy())
    texts = pc.binary_join_element_wise(
        rows["question"].take(non_ascii_indices), rows["answer"].take(non_ascii_indices), " "
    )
    characters = pc.count_substring_regex(texts, f"[{_UNSPACED}]").to_numpy()
    words = pc.count_substring_regex(texts, rf"[^\PL{_UNSPACED}]+").to_numpy()
    unspaced_mask[non_ascii_indices] = characters >= np.maximum(words, 1)
    return unspaced_mask


def drop_unspaced_rows(corpus: Corpus) -> Corpus:
    unspaced = is_unspaced(corpus.rows)
    if unspaced.all():
        raise ZsvqaError(
            "Every question is in a script without spaces, such as Chinese, which the tokenizer cannot segment. "
            "Pass English questions."
        )
    if not (count := int(unspaced.sum())):
        return corpus
    note = (
        f"Excluded {count:,} of {format_count(len(unspaced), 'row')}, because they are in a script without "
        "spaces, such as Chinese, which the tokenizer cannot segment."
    )
    return replace(corpus, rows=corpus.rows.filter(~unspaced), notes=[*corpus.notes, note])


def find_local_ids(ids: pa.ChunkedArray, names: pa.ChunkedArray) -> list[str]:
    """Return the image ids that contain a directory outside the dataset."""
    if not pa.types.is_string(ids.type):
        return []
    is_outside = pc.or_kleene(*(pc.match_substring_regex(texts, _LOCAL_PATH) for texts in (ids, names)))
    has_directory = pc.and_not(pc.match_substring_regex(ids, r"[/\\]"), pc.match_substring_regex(ids, r"^\d+/[^/\\]*$"))
    return ids.filter(pc.and_(is_outside, has_directory)).unique().sort().to_pylist()


def anonymize_image_ids(rows: pa.Table) -> pa.Table:
    """Replace each local directory in the image ids by a number, as in `2/cat.jpg`."""
    ids = rows["image_id"]
    names = rows["image_name"] if "image_name" in rows.column_names else ids
    if not (local := find_local_ids(ids, names)):
        return rows
    numbers: dict[str, int] = {}
    taken = {text.partition("/")[0] for text in set(ids.unique().to_pylist()) - set(local)}
    free = (number for number in range(1, len(local) + len(taken) + 1) if str(number) not in taken)
    public = []
    for path in local:
        directory, _, file = path.replace("\\", "/").rpartition("/")
        numbers[directory] = numbers.get(directory) or next(free)
        public.append(f"{numbers[directory]}/{file}")
    ids = pc.coalesce(pa.array(public).take(pc.index_in(ids, pa.array(local))), ids)
    if "image_name" not in rows.column_names:  # the files are still found by their paths
        rows = rows.append_column("image_name", pc.replace_substring(names, "\\", "/"))
    return rows.set_column(rows.column_names.index("image_id"), "image_id", ids)
