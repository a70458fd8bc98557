"""`open_vocab`'s general word list, and the frozen embeddings of a run's answers and words."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from zsvqa_hf.encoders.text_encoder import LanguageModel, TextEncoder
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import write_bytes

MAX_GENERAL_WORDS = 25_000  # above an English tokenizer's whole words; a multilingual one has several times as many

# The marks with which SentencePiece and byte-level tokenizers begin a word, and CLIP's ends one.
_WORD = re.compile(r"[▁Ġ]?([a-z]{3,})(?:</w>)?")


def list_general_words(tokenizer: Any) -> list[str]:
    """Return the words that are single tokens, in token id order, which approximates frequency order."""
    tokens = tokenizer.get_vocab()
    matches = map(_WORD.fullmatch, sorted(tokens, key=tokens.__getitem__))
    words = list(dict.fromkeys(match[1] for match in matches if match))
    pieces = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"] if words else []
    return [word for word, ids in zip(words, pieces, strict=True) if len(ids) == 1][:MAX_GENERAL_WORDS]


_CAPTION = "a photo of {}"
_STORED_NAMES = {"visual": "looks", "textual": "meanings", "first_tokens": "openings", "is_multi_token": "in_pieces"}


@dataclass(frozen=True)
class Lexicon:
    """One row for each entry."""

    visual: Tensor  # [entries, image features], by the image encoder's own text tower; no columns if it has none
    textual: Tensor  # [entries, text features], by the text encoder
    first_tokens: Tensor  # [entries, language model's features]
    is_multi_token: Tensor  # [entries]: the language model needs several tokens for it
    ranks: Tensor  # [entries]: the index in the general word list, or its length if the entry is not in it

    @classmethod
    def embed(
        cls,
        entries: list[str],
        general: list[str],
        text: TextEncoder,
        tower: TextEncoder | None,
        language: LanguageModel,
    ) -> Self:
        first_tokens, is_multi_token = language.embed_first_tokens(entries)
        rank_by_word = {word: rank for rank, word in enumerate(general)}
        return cls(
            visual=tower.embed(list(map(_CAPTION.format, entries))) if tower else torch.empty(len(entries), 0),
            textual=text.embed(entries),
            first_tokens=first_tokens,
            is_multi_token=is_multi_token,
            ranks=torch.tensor([rank_by_word.get(entry, len(general)) for entry in entries]),
        )

    def save(self, path: Path) -> None:
        write_bytes(
            path, safetensors.torch.save({_STORED_NAMES.get(name, name): table for name, table in vars(self).items()})
        )

    @classmethod
    def load(cls, path: Path, entry_count: int) -> Self:
        error = ZsvqaError(f"{path} is missing or damaged, or belongs to another run. Restore the file.")
        try:
            stored = safetensors.torch.load_file(path)
            lexicon = cls(**{field.name: stored[_STORED_NAMES.get(field.name, field.name)] for field in fields(cls)})
        except (OSError, KeyError, safetensors.SafetensorError):
            raise error from None
        if any(len(table) != entry_count for table in vars(lexicon).values()):
            raise error
        return lexicon
