"""Cached text embeddings from a frozen `transformers` model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zsvqa_hf.encoders.cache import CachedArrays
from zsvqa_hf.encoders.pretrained import Pretrained, compute_fingerprint
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.hashing import hash_bytes
from zsvqa_hf.runtime.devices import PRECISION_NAMES, get_default_device, get_frozen_dtype

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

_MAX_TOKENS = 64  # also the length that SigLIP was trained on
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 64, 1024


class TextEncoder:
    """Unit-norm embeddings: from the text tower of a dual encoder, else the mean of the token states."""

    method = "text, unit length"  # part of the cache's key

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self.pretrained.load(AutoTokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ZsvqaError(f"{self.pretrained.name} has no tokenizer. {self.pretrained.hint}")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        return tokenizer

    @cached_property
    def fingerprint(self) -> str:
        tokens = hash_bytes(repr(sorted(self.tokenizer.get_vocab().items())).encode()).hex()
        return compute_fingerprint(self.pretrained.files, f"{self.method}, tokens {tokens}")

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Return [texts, size] in float16 on the CPU. Texts that are not cached are distributed over the processes."""
        device = get_default_device()
        settings = {"precision": PRECISION_NAMES[get_frozen_dtype(device)]}
        cache = CachedArrays("text-features", self.fingerprint, settings, self._validate_legacy_rows)
        keys = [hash_bytes(text.encode()) for text in texts]
        texts_by_key = dict(zip(keys, texts, strict=True))

        def encode(requested: list[bytes]) -> np.ndarray:
            embeddings = self._encode([texts_by_key[key] for key in requested])
            if not embeddings.isfinite().all():
                raise ZsvqaError(f"{self.pretrained.name} overflows 16 bits. {self.pretrained.hint}")
            return embeddings.cpu().numpy()

        cache.fill(
            sorted(texts_by_key, key=lambda key: (len(texts_by_key[key]), key)),  # minimizes padding
            encode,
            chunk_size=_CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE,
            label=f"Encoding texts with {self.pretrained.name}",
        )
        return torch.from_numpy(cache.make_reader(keys)(np.arange(len(keys))))

    def _validate_legacy_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the usable ones among cached `rows` whose precision was not recorded."""
        return np.isfinite(rows).all(1)

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModel

        model = self.pretrained.load_frozen(AutoModel)
        if not (
            hasattr(model, "get_text_features")
            if self.pretrained.is_dual_encoder
            else model.main_input_name == "input_ids"
        ):
            raise ZsvqaError(f"{self.pretrained.name} does not embed text. {self.pretrained.hint}")
        return model.get_encoder() if model.config.is_encoder_decoder else model

    def _tokenize(self, texts: Sequence[str]) -> Any:
        padding = "max_length" if self.pretrained.is_dual_encoder else "longest"
        return self.tokenizer(
            list(texts), padding=padding, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
        ).to(self._model.device)

    @torch.no_grad()
    def _encode(self, texts: Sequence[str]) -> Tensor:
        model, inputs = self._model, self._tokenize(texts)
        if self.pretrained.is_dual_encoder:
            embeddings = model.get_text_features(**inputs).pooler_output.float()
        else:
            embeddings = (model(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(embeddings).half()


class LanguageModel(TextEncoder):
    """The first-token distribution of an encoder-decoder language model, given a question without its image.

    The dot product of a text's embedding and an answer's first-token embedding is the log-probability that the
    completion starts with that token. Each question therefore needs one forward pass, for any set of candidates.
    """

    method = "first reply token, then log of the softmax's sum"

    def embed_first_tokens(self, answers: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return each answer's first-token embedding, [answers, size], and whether it is not one token, [answers]."""
        token_ids = self.tokenizer(list(answers), add_special_tokens=False)["input_ids"]
        space_id = self.tokenizer.get_vocab().get("▁")
        first_ids = [next((token for token in tokens if token != space_id), 0) for tokens in token_ids]
        rows = self._model.get_output_embeddings().weight[first_ids].cpu()
        embeddings = torch.nn.functional.pad(rows.half(), (0, 1), value=-1)
        return embeddings, torch.tensor([len(tokens) != 1 for tokens in token_ids])

    def _validate_legacy_rows(self, rows: np.ndarray) -> np.ndarray:
        """Accept only rows computed in bf16, whose three low mantissa bits are zero: T5 overflowed in pure fp16."""
        return ~(np.ascontiguousarray(rows[:, :-1]).view(np.uint16) & 0b111).any(1) & super()._validate_legacy_rows(
            rows
        )

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForSeq2SeqLM

        model = self.pretrained.load_frozen(AutoModelForSeq2SeqLM)
        if model.generation_config.decoder_start_token_id is None:
            raise ZsvqaError(f"{self.pretrained.name} has no decoder_start_token_id. {self.pretrained.hint}")
        return model

    @torch.no_grad()
    def _encode(self, texts: Sequence[str]) -> Tensor:
        model = self._model
        start = torch.full((len(texts), 1), model.generation_config.decoder_start_token_id, device=self._model.device)
        inputs, states = self._tokenize(texts), []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: states.append(args[0][:, 0])):
            logits = model(inputs["input_ids"], inputs["attention_mask"], decoder_input_ids=start).logits[:, 0]
        return torch.cat([states[0].float(), logits.float().logsumexp(1, keepdim=True)], 1).half()
