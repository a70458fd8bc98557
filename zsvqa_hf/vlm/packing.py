"""One sequence for all the questions about an image.

The tokens that an image's rows share come first. Each row's remaining tokens follow as a branch, which attends to that
prefix and to itself, and whose positions continue from the prefix. Every token therefore has the context and the
position that it has in its own row.
"""

import inspect
import logging
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zsvqa_hf.runtime.devices import is_out_of_memory
from zsvqa_hf.vlm.processing import Tensors, list_per_token_inputs, move_to_model
from zsvqa_hf.vlm.vision_tower import GRID, VisionTower

logger = logging.getLogger(__name__)

Inputs = dict[str, Any]

IGNORE_INDEX = -100  # the label of a token that is excluded from the loss
_STATIC_MULTIPLE = 32
_PREFIX, _PADDING = -1, -2  # branch ids; a row's id is its index in the batch
_PROBE_TEXTS = ["What color is it?", "How many are there on the left?"]
_FP32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1  # of the logits' relative error


@dataclass(frozen=True)
class PromptTree:
    """An image's tensors from the vision tower, and the token ids of the prompts about it by row index."""

    image: Tensors
    prompts: dict[int, list[int]]


class PackedDecoder:
    """Runs a decoder-only model on prompt trees. Use it only if `verify` returns true."""

    def __init__(self, model: Any, tower: VisionTower, pad_token_id: int) -> None:
        self._model, self._tower, self._pad_token_id = model, tower, pad_token_id
        self._config = model.config.get_text_config()
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        # The tree mask replaces the model's sliding-window mask, so a row must fit in the window.
        self.max_row_length = getattr(self._config, "sliding_window", None) or math.inf

    def verify(self, image: Any, reference_model: Any) -> bool:
        """Return whether packing reproduces the logits of `reference_model` on two questions about `image`."""
        layer_types = set(getattr(self._config, "layer_types", None) or ())
        if not layer_types <= {"full_attention", "sliding_attention"}:
            return False
        if self._config._attn_implementation not in ("sdpa", "eager"):  # the others take no arbitrary mask
            return False
        [features] = self._tower.load_features([image])
        prompts = self._tower.build_prompts(_PROBE_TEXTS, [features] * len(_PROBE_TEXTS))
        if prompts is None:
            return False
        was_training = self._model.training
        try:
            # Autocast would cache its copies of trainable weights without their gradients.
            with torch.no_grad(), torch.autocast(self._model.device.type, enabled=False):
                self._model.eval()
                return self._matches_reference(PromptTree(features, dict(enumerate(prompts))), reference_model)
        except Exception as error:  # a model can reject a 4D mask or explicit positions in any way
            if is_out_of_memory(error):
                raise
            logger.debug("Questions are not packed: %r", error)
            return False
        finally:
            self._model.train(was_training)

    def _matches_reference(self, tree: PromptTree, reference_model: Any) -> bool:
        """Compare the last row, which follows another branch. Masks and positions are compared exactly."""
        row, prompt = list(tree.prompts.items())[-1]
        inputs = move_to_model(self._tower.collate([prompt], [tree.image]), self._model)
        decoder_inputs: dict[str, Any] = {}
        with self._model.get_decoder().register_forward_pre_hook(
            lambda _, args, kwargs: decoder_inputs.update(kwargs), with_kwargs=True
        ):
            expected = reference_model(**inputs, use_cache=False).logits[0, -2:].float()
        mask, positions = decoder_inputs["attention_mask"], decoder_inputs.get("position_ids")
        if not (isinstance(mask, Tensor) and mask.ndim == 2):  # the model built a mask, such as a bidirectional one
            return False
        positions = torch.arange(len(prompt)) if positions is None else positions.cpu().reshape(-1, len(prompt))
        if not (positions == self._compute_positions(tree.image, prompt)).all():
            return False

        batch = self._create_batch(use_cache=True)
        shortened = PromptTree(tree.image, tree.prompts | {row: prompt[:-1]})
        prefill_logits = self._prefill(batch, [shortened])[-1]
        actual = torch.stack([prefill_logits, self._decode(batch, {row: prompt[-1]})[0]]).float()
        tolerance = _FP32_TOLERANCE if self._model.dtype == torch.float32 else _HALF_TOLERANCE
        return bool((actual - expected).norm() <= tolerance * (expected - expected.mean(-1, keepdim=True)).norm())

    def collate(self, trees: Sequence[PromptTree], answers: Sequence[list[int]], *, is_static: bool = False) -> Inputs:
        """Return the inputs of `compute_losses`, on the model's device.

        Args:
            trees: The prompts.
            answers: The token ids of each row's answer, with its end token.
            is_static: Pad the sequences and the targets to a multiple of 32, so that few shapes occur.
        """
        multiple = _STATIC_MULTIPLE if is_static else 1
        continuations = {row: tokens[:-1] for row, tokens in enumerate(answers)}
        inputs = self._collate_prompts(self._create_batch(use_cache=False), trees, continuations, multiple)
        [targets] = _pad([list(chain.from_iterable(answers))], IGNORE_INDEX, multiple)
        return inputs | move_to_model({"targets": targets}, self._model)

    def compute_losses(self, inputs: Inputs) -> Tensor:
        """Return the negative log-likelihood of each token of the concatenated answers, and zeros for padding."""
        model_inputs = {name: value for name, value in inputs.items() if name != "targets"}
        logits = self._forward(self._create_batch(use_cache=False), model_inputs).float()
        return torch.nn.functional.cross_entropy(logits, inputs["targets"], ignore_index=IGNORE_INDEX, reduction="none")

    @torch.no_grad()
    def generate(
        self, trees: Sequence[PromptTree], max_new_tokens: int, end_tokens: Container[int]
    ) -> dict[int, list[int]]:
        """Decode greedily, with one host synchronization per step. A finished row is not decoded further.

        Returns:
            The new token ids of each row, including its end token.

        Raises:
            FloatingPointError: The logits are not finite.
        """
        completions: dict[int, list[int]] = {row: [] for tree in trees for row in tree.prompts}
        batch, rows = self._create_batch(use_cache=True), list(completions)
        logits = self._prefill(batch, trees)
        while True:
            scores, token_ids = logits.max(-1)
            next_tokens = token_ids.masked_fill(~scores.isfinite(), -1).tolist()
            if -1 in next_tokens:
                raise FloatingPointError
            for row, token in zip(rows, next_tokens, strict=True):
                completions[row].append(token)
            rows = [
                row for row in rows if completions[row][-1] not in end_tokens and len(completions[row]) < max_new_tokens
            ]
            if not rows:
                return completions
            logits = self._decode(batch, {row: completions[row][-1] for row in rows})

    def _create_batch(self, *, use_cache: bool) -> "_Batch":
        from transformers import DynamicCache

        return _Batch(DynamicCache() if use_cache else None, [], {})

    def _compute_positions(self, image: Tensors, prompt: list[int]) -> Tensor:
        """Return [axes, tokens]: one axis, or M-RoPE's three. It is computed on the host."""
        if not hasattr(self._model.base_model, "get_rope_index"):
            return torch.arange(len(prompt))[None]
        inputs = self._tower.build_row(prompt, image)
        inputs = {name: inputs[name][None] for name in list_per_token_inputs(image)}
        return self._model.base_model.get_rope_index(**inputs, image_grid_thw=image[GRID])[0][:, 0]

    def _prefill(self, batch: "_Batch", trees: Sequence[PromptTree]) -> Tensor:
        """Return the logits at the last token of each prompt."""
        continuations = {row: () for tree in trees for row in tree.prompts}
        return self._forward(batch, self._collate_prompts(batch, trees, continuations))

    def _collate_prompts(
        self, batch: "_Batch", trees: Sequence[PromptTree], continuations: dict[int, Any], multiple: int = 1
    ) -> Inputs:
        """Return the inputs for the logits at each row's last prompt token and at its continuation, in their order."""
        token_ids, branch_ids, positions, outputs = [], [], [], {}
        for sequence, tree in enumerate(trees):
            prompts = list(tree.prompts.values())
            columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)  # each branch needs a token
            prefix_length = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
            first_positions = self._compute_positions(tree.image, prompts[0])
            start = int(first_positions[0, prefix_length])
            tokens, branches, branch_positions = prompts[0][:prefix_length], [_PREFIX] * prefix_length, list[int]()
            for row, prompt in tree.prompts.items():
                branch = [*prompt[prefix_length:], *continuations[row]]
                tokens += branch
                branches += [row] * len(branch)
                branch_positions += range(start, start + len(branch))
                output_indices = range(len(tokens) - len(continuations[row]) - 1, len(tokens))
                outputs[row] = [(sequence, index) for index in output_indices]
                batch.next_positions[row] = sequence, start + len(branch)
            token_ids.append(tokens)
            branch_ids.append(branches)
            text_positions = torch.tensor(branch_positions).expand(len(first_positions), -1)
            positions.append(torch.cat([first_positions[:, :prefix_length], text_positions], 1).T)
        position_ids = pad_sequence(positions, batch_first=True).permute(2, 0, 1).squeeze(0)
        ordered_outputs = [index for row in continuations for index in outputs[row]]
        inputs = self._collate_tokens(token_ids, branch_ids, position_ids, ordered_outputs, multiple)
        input_ids = inputs.pop("input_ids")
        return inputs | self._tower.embed_images(input_ids, [tree.image for tree in trees])

    def _decode(self, batch: "_Batch", next_tokens: dict[int, int]) -> Tensor:
        """Append one token to each of these rows, and return their logits."""
        rows_by_sequence: list[list[int]] = [[] for _ in range(len(batch.branch_ids[0]))]
        outputs = []
        for row in next_tokens:
            sequence, _ = batch.next_positions[row]
            outputs.append((sequence, len(rows_by_sequence[sequence])))
            rows_by_sequence[sequence].append(row)
        positions = _pad([[batch.next_positions[row][1] for row in rows] for rows in rows_by_sequence], 0)
        for row in next_tokens:
            sequence, position = batch.next_positions[row]
            batch.next_positions[row] = sequence, position + 1
        token_ids = [[next_tokens[row] for row in rows] for rows in rows_by_sequence]
        if hasattr(self._model.base_model, "get_rope_index"):
            positions = positions.expand(3, -1, -1)
        return self._forward(batch, self._collate_tokens(token_ids, rows_by_sequence, positions, outputs))

    def _collate_tokens(
        self,
        token_ids: list[list[int]],
        branch_ids: list[list[int]],
        position_ids: Tensor,
        outputs: list[tuple[int, int]],
        multiple: int = 1,
    ) -> Inputs:
        """Pad the new tokens of each sequence, and the (sequence, index) pairs whose logits are needed."""
        inputs = {
            "input_ids": _pad(token_ids, self._pad_token_id, multiple),
            "position_ids": torch.nn.functional.pad(position_ids, (0, -position_ids.shape[-1] % multiple)),
            "branch_ids": _pad(branch_ids, _PADDING, multiple),
            "outputs": _pad(list(map(list, zip(*outputs, strict=True))), 0, multiple),
        }
        return move_to_model(inputs, self._model)

    def _forward(self, batch: "_Batch", inputs: Inputs) -> Tensor:
        """Run the model on new tokens. The output layer receives only the positions of `inputs["outputs"]`."""
        batch.branch_ids.append(inputs.pop("branch_ids"))
        sequences, indices = inputs.pop("outputs")
        mask = build_tree_mask(torch.cat(batch.branch_ids, 1), batch.branch_ids[-1].shape[1], self._model.dtype)
        options = {"use_cache": batch.cache is not None, self._cache_keyword: batch.cache}
        with self._model.get_output_embeddings().register_forward_pre_hook(
            lambda _, args: args[0].flatten(0, 1).index_select(0, sequences * args[0].shape[1] + indices)[None]
        ):
            return self._model(**inputs, **options, attention_mask=mask).logits[0]


@dataclass(frozen=True)
class _Batch:
    """The state of packed sequences between forward passes."""

    cache: Any
    branch_ids: list[Tensor]  # [sequences, new tokens] of each pass
    next_positions: dict[int, tuple[int, int]]  # by row: its sequence, and the position of its next token


def build_tree_mask(branch_ids: Tensor, query_count: int, dtype: torch.dtype) -> Tensor:
    """Return the additive mask [sequences, 1, queries, keys] for the last `query_count` tokens of `branch_ids`."""
    indices = torch.arange(branch_ids.shape[1], device=branch_ids.device)
    keys, queries = branch_ids[:, None, :], branch_ids[:, -query_count:, None]
    is_visible = ((keys == _PREFIX) | (keys == queries)) & (indices <= indices[-query_count:, None])
    return torch.zeros_like(is_visible, dtype=dtype).masked_fill_(~is_visible, torch.finfo(dtype).min)[:, None]


def _pad(sequences: list[list[int]], value: int, multiple: int = 1) -> Tensor:
    width = math.ceil(max(map(len, sequences)) / multiple) * multiple
    return torch.tensor([sequence + [value] * (width - len(sequence)) for sequence in sequences])
