"""The user's own list of words to hold out. The words on one line form a concept, and are held out together."""

import re
import unicodedata
from typing import TYPE_CHECKING

import numpy as np

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import StrPath, to_path
from zsvqa_hf.io.tables import open_text
from zsvqa_hf.splits.family import WordList
from zsvqa_hf.text.families import find_word_families

if TYPE_CHECKING:
    from spacy.language import Language

_SEPARATOR = re.compile(r"[,;\t]")  # a spreadsheet saves any of these


def read_held_out_words(path: StrPath) -> WordList:
    """Read a words file into a canonical form: lower-cased, deduplicated and sorted.

    Args:
        path: A text file with one concept per line, and commas between the words of a concept.

    Raises:
        ZsvqaError: The file cannot be read, or has no words.
    """
    with open_text(path := to_path(path)) as file:
        lines = unicodedata.normalize("NFC", file.read().lower()).splitlines()
    concepts = {tuple(sorted({word.strip(' "\xa0') for word in _SEPARATOR.split(line)} - {""})) for line in lines}
    if not (concepts := concepts - {()}):
        raise ZsvqaError(f"{path} has no words. Write one per line, with commas between words to hold out together.")
    return tuple(sorted(concepts))


def find_concepts(vocabulary: list[str], word_list: WordList, nlp: "Language") -> tuple[np.ndarray, dict[str, int]]:
    """Merge the word families of each line of `word_list`. Entries of several tokens are ignored.

    Returns:
        The concept of each word of `vocabulary`, which is the index of the concept's first word; and the concept of
        each listed word whose family occurs in `vocabulary`.
    """
    lines = [[word for word in line if len(nlp.make_doc(word)) == 1] for line in word_list]
    listed = sorted({word for line in lines for word in line})
    concepts = find_word_families([*vocabulary, *listed], nlp)
    indices = {word: len(vocabulary) + index for index, word in enumerate(listed)}
    occurring = [word for word, index in indices.items() if concepts[index] < len(vocabulary)]
    for line in lines:
        if len(merged := np.unique(concepts[[indices[word] for word in line]])) > 1:
            concepts[np.isin(concepts, merged)] = merged[0]
    return concepts[: len(vocabulary)], {word: int(concepts[indices[word]]) for word in occurring}
