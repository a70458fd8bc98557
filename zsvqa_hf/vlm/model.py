"""A `transformers` image-text-to-text model: generation, and the likelihood of an answer."""

import inspect
import math
from collections import ChainMap
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from zsvqa_hf.encoders.pretrained import (
    Pretrained,
    translate_load_errors,
)
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.images import ImageInput, open_rgb
from zsvqa_hf.io.progress import split_batches
from zsvqa_hf.runtime.collectives import run_on_all_ranks
from zsvqa_hf.vlm.batching import (
    MAX_ROWS_PER_SEQUENCE,
    MemoryBackoff,
    batch_by_tokens,
    compute_token_budget,
    get_free_memory,
)
from zsvqa_hf.vlm.loading import (
    BLIP_VQA,
    VLM_HINT,
    Adapter,
    reset_generation_config,
    resolve_generation,
    resolve_model_class,
)
from zsvqa_hf.vlm.packing import IGNORE_INDEX, PackedDecoder, PromptTree
from zsvqa_hf.vlm.processing import (
    TILE_GRIDS,
    Tensors,
    list_per_token_inputs,
    load_processor,
    move_to_device,
    move_to_model,
    process_chat_batch,
    process_text_batch,
    render_answer_context,
    translate_processor_errors,
)
from zsvqa_hf.vlm.prompting import (
    Completion,
    Generation,
    batch_by_image,
    group_indices,
)
from zsvqa_hf.vlm.vision_tower import VisionTower

_TILING_OPTION = "do_image_splitting"
_LENGTH_BUCKET_SIZE = 500  # characters
_CHARACTERS_PER_TOKEN = 3  # a low estimate, for sizing batches
_TEMPLATE_SUFFIX_LENGTH = 16  # an estimate of the prompt's tokens after the question
_MIN_IMAGE_LENGTH = 256  # tokens
# A larger step or model is bound by computation, and a CUDA graph would only hold its activations twice.
_MAX_STATIC_TOKENS, _MAX_STATIC_MEMORY_FRACTION = 2048, 1 / 8


class Vlm:
    """A loaded model with its processor.

    Args:
        pretrained: The base model.
        generation: The prompt and the decoding settings.
        adapter: A PEFT adapter to apply.
        tiles: If false, image splitting is disabled unless `generation.processor_options` enables it.
        fp32: Compute in fp32 rather than in the device's half precision.

    Raises:
        ZsvqaError: The model cannot be loaded or does not generate text, or a processor option is unknown.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        generation: Generation,
        *,
        adapter: Adapter | None = None,
        tiles: bool = True,
        fp32: bool = False,
    ) -> None:
        self.name, self.generation = pretrained.name, resolve_generation(generation, pretrained)
        model_class = resolve_model_class(pretrained)
        source = replace(pretrained, name=str(adapter.directory)) if adapter and adapter.has_processor else pretrained
        self.processor = load_processor(source, generation.processor_options)
        if not tiles and hasattr(self.processor.image_processor, _TILING_OPTION):
            self.processor.image_processor.do_image_splitting = generation.processor_options.get(_TILING_OPTION, False)
        self.model = pretrained.load_frozen(model_class, fp32=fp32)
        reset_generation_config(self.model)
        if TILE_GRIDS in generation.processor_options:
            setattr(self.model.config, TILE_GRIDS, generation.processor_options[TILE_GRIDS])
        self.tokenizer = self.processor.tokenizer
        self.tokenizer.padding_side = "right" if self.model.config.is_encoder_decoder else "left"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._special_tokens = {
            id_: token.content for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        self._generator = adapter.apply_to(self.model) if adapter else self.model
        # An adapter may modify the vision tower too.
        fingerprint = pretrained.fingerprint + (adapter.fingerprint if adapter else "")
        separable = VisionTower.is_separable(self.model, self.processor)
        self.tower = VisionTower(self.model, self.processor, fingerprint) if separable else None
        self.packer = PackedDecoder(self.model, self.tower, self.tokenizer.pad_token_id) if self.tower else None
        self._is_packer_verified = False

    def generate(self, questions: Sequence[str], images: Sequence[ImageInput | None]) -> list[Completion]:
        """Return the greedy completion of each question about its image. If the images are None, none is shown.

        Raises:
            ZsvqaError: The model rejects a row or needs an image, or its logits are not finite.
        """
        completions: dict[int, Completion] = {}
        for rows, inputs in self._iter_batches(questions, images):
            results = self._generate(inputs, beams=1) if isinstance(inputs, dict) else self._generate_packed(inputs)
            completions.update(zip(rows, results, strict=True))
        return [completions[row] for row in range(len(questions))]

    def generate_distributed(
        self,
        questions: Sequence[str],
        paths: Sequence[str | None],
        accelerator: Accelerator,
        *,
        batch_size: int | None = None,
        completed_rows: Container[int] = (),
    ) -> Iterator[dict[int, Completion]]:
        """Generate completions on all processes.

        Rounding depends on the batch, so the batches are the same after an interruption and for any process count.
        Each process takes a contiguous range of them, so that few images are encoded twice.

        Args:
            questions: The question of each row.
            paths: The image file of each row, or None in every row to ask without images.
            accelerator: The processes that share the work.
            batch_size: The number of rows in a batch of one process. Default: a token budget from free memory.
            completed_rows: The indices of rows to skip.

        Yields:
            After each step, the completions of all processes by row index.
        """
        if batch_size is None:
            # Every process must use the same batches, so the one with the least memory determines them.
            token_budget = min(run_on_all_ranks(partial(compute_token_budget, self.model)))
            lengths = run_on_all_ranks(partial(self._measure_prompt, paths))[0]
            all_batches = self._batch_by_tokens(questions, paths, token_budget, *lengths)
        else:
            all_batches = batch_by_image(paths, batch_size)
        batches = [
            pending_rows for rows in all_batches if (pending_rows := [row for row in rows if row not in completed_rows])
        ]
        step_count = math.ceil(len(batches) / accelerator.num_processes)
        local_batches = batches[accelerator.process_index * step_count :][:step_count]
        local_batches += [[]] * (step_count - len(local_batches))
        steps = self._prefetch_batches(local_batches, questions, paths)
        generate_rows = partial(self._generate_rows, questions, paths)
        generate_batch = MemoryBackoff(generate_rows) if batch_size is None else generate_rows

        def run_step(rows: list[int]) -> dict[int, Completion]:
            return dict(zip(rows, generate_batch(rows), strict=True))

        for rows in steps:
            yield dict(ChainMap(*run_on_all_ranks(partial(run_step, rows))))

    def generate_batches(self, questions: Sequence[str], paths: Sequence[str]) -> Iterator[dict[int, Completion]]:
        """Generate in this process alone, and yield the completions of each batch by row index."""
        token_budget = compute_token_budget(self.model)
        batches = self._batch_by_tokens(questions, paths, token_budget, *self._measure_prompt(paths))
        generate_batch = MemoryBackoff(partial(self._generate_rows, questions, paths))
        for rows in self._prefetch_batches(batches, questions, paths):
            yield dict(zip(rows, generate_batch(rows), strict=True))

    def generate_beams(self, question: str, image: ImageInput, beam_count: int) -> list[Completion]:
        """Return the final hypotheses of a beam search with `beam_count` beams."""
        [(_, inputs)] = self._iter_batches([question], [image])
        assert isinstance(inputs, dict)  # a single row is not packed
        return self._generate(inputs, beams=beam_count)

    def check_trainable(self) -> None:
        """Raise `ZsvqaError` for a model for which `compute_log_likelihoods` would be wrong."""
        is_captioner = self.model.config.model_type == "pix2struct" and not self.processor.image_processor.is_vqa
        if is_captioner or type(self.model).__name__ == BLIP_VQA:
            raise ZsvqaError(f"{self.name} can answer with `zsvqa predict`, but not be fine-tuned. Name a chat model.")
        _ = self._answer_format

    def compute_log_likelihoods(
        self, questions: Sequence[str], images: Sequence[ImageInput], answers: Sequence[str]
    ) -> Tensor:
        """Compute the log-likelihood of each answer, given its question and image.

        Args:
            questions: The question of each row.
            images: The image of each row.
            answers: The answer of each row.

        Returns:
            [rows]: the sum over the answer's tokens and its end token. Prompt tokens do not contribute.
        """
        tokens = self._tokenize_answers(answers)
        totals = torch.zeros(len(answers), device=self.model.device)
        for rows, inputs in self._iter_batches(questions, images, answers, max(map(len, tokens))):
            targets = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokens[row]) for row in rows], True, IGNORE_INDEX)
            if isinstance(inputs, dict):
                targets = move_to_device(targets, self.model.device)
                logits = self._compute_answer_logits(inputs, targets).float()
                losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            else:
                losses = self._compute_packed_losses(inputs, [tokens[row] for row in rows], targets.flatten())
            totals[rows] = -losses.view_as(targets).sum(1)
        if self.model.dtype == torch.float16 and not totals.isfinite().all():
            raise self._create_overflow_error()
        return totals

    def collate_static_batch(
        self, questions: Sequence[str], images: Sequence[ImageInput], answers: Sequence[str]
    ) -> Tensors | None:
        """Return the rows as padded tensors for `compute_static_loss`, or None if a CUDA graph does not suit them."""
        if not self._is_launch_bound or not self._can_pack(images[0], 0):
            return None
        tokens = self._tokenize_answers(answers)
        [(_, trees), *others] = self._iter_batches(questions, images, answers, max(map(len, tokens)), always_pack=True)
        if others or isinstance(trees, dict):
            return None
        assert self.packer
        inputs = self.packer.collate(trees, tokens, is_static=True)
        return inputs if "inputs_embeds" in inputs and inputs["branch_ids"].numel() <= _MAX_STATIC_TOKENS else None

    def compute_static_loss(self, batch: Tensors) -> Tensor:
        """Return the negative sum of `compute_log_likelihoods` for a result of `collate_static_batch`."""
        assert self.packer
        return self.packer.compute_losses(batch).sum()

    @cached_property
    def _is_launch_bound(self) -> bool:
        free_bytes = get_free_memory(self.model.device)
        weight_bytes = self.model.get_memory_footprint()
        return free_bytes is None or weight_bytes <= _MAX_STATIC_MEMORY_FRACTION * (weight_bytes + free_bytes)

    def _tokenize_answers(self, answers: Sequence[str]) -> list[list[int]]:
        space, end_id = self._answer_format
        texts = [space + self._escape_special_tokens(answer) for answer in answers]
        return [[*ids, end_id] for ids in self.tokenizer(texts, add_special_tokens=False)["input_ids"]]

    def _format_prompt(self, question: str) -> str:
        return self.generation.format_prompt(self._escape_special_tokens(question))

    def _generate_rows(
        self, questions: Sequence[str], paths: Sequence[str | None], rows: list[int]
    ) -> list[Completion]:
        return self.generate([questions[row] for row in rows], [paths[row] for row in rows]) if rows else []

    def _measure_prompt(self, paths: Sequence[str | None]) -> tuple[int, bool]:
        """Return the tokens of an empty question about the first image, and whether rows will be packed."""
        if not paths:
            return 0, False
        [(_, inputs)] = self._iter_batches([""], paths[:1])
        assert isinstance(inputs, dict)  # a single row is not packed
        length = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        is_shared = paths[0] is not None and len(set(paths)) < len(paths)
        # Without a separable tower, the image's tokens may not be among the prompt's.
        return (
            length if self.tower or paths[0] is None else max(length, _MIN_IMAGE_LENGTH),
            is_shared and self._can_pack(paths[0], length + self.generation.max_new_tokens),
        )

    def _batch_by_tokens(
        self, questions: Sequence[str], paths: Sequence[str | None], token_budget: int, length: int, is_packed: bool
    ) -> list[list[int]]:
        extra_length = self.generation.max_new_tokens + (_TEMPLATE_SUFFIX_LENGTH if is_packed else length)
        row_lengths = [len(question) // _CHARACTERS_PER_TOKEN + extra_length for question in questions]
        return batch_by_tokens(paths, row_lengths, length if is_packed else 0, token_budget)

    def _prefetch_batches(
        self, batches: list[list[int]], questions: Sequence[str], paths: Sequence[str | None]
    ) -> Iterator[list[int]]:
        """Yield each batch, while threads tokenize the next one and read and preprocess its images."""
        if not self.tower:
            yield from batches
            return
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            try:
                for rows, next_rows in zip_longest(batches, batches[1:], fillvalue=list[int]()):
                    if next_texts := {self._format_prompt(questions[row]) for row in next_rows if paths[row]}:
                        self.tower.prefetch_tokens(next_texts, pool)
                    self.tower.prefetch([path for row in rows + next_rows if (path := paths[row])], pool)
                    yield rows
            finally:
                self.tower.cancel_prefetching()

    def _can_pack(self, image: Any, row_length: int) -> bool:
        """Return whether packing is exact for rows of this length. The first call verifies it on `image`."""
        if self.packer and not self._is_packer_verified:
            self.packer = self.packer if self.packer.verify(image, self._generator) else None
            self._is_packer_verified = True
        return self.packer is not None and row_length <= self.packer.max_row_length

    def _iter_batches(
        self,
        questions: Sequence[str],
        images: Sequence[Any],
        answers: Sequence[str] = (),
        answer_length: int = 0,
        *,
        always_pack: bool = False,
    ) -> Iterator[tuple[list[int], dict[str, Any] | list[PromptTree]]]:
        """Yield the row indices of each forward pass, with its model inputs or, if it is packed, its prompt trees."""
        texts = list(map(self._format_prompt, questions))
        # A batch is padded to its longest row, so very long rows are batched separately to bound memory.
        bucket_keys = [
            (len(q) + len(a)) // _LENGTH_BUCKET_SIZE for q, a in zip_longest(questions, answers, fillvalue="")
        ]
        if not self.processor.chat_template:  # older models, such as BLIP and GIT, mishandle padding
            bucket_keys = list(map(len, self.tokenizer(texts)["input_ids"]))
        for rows in group_indices(bucket_keys).values():
            batch_texts, batch_images = [texts[row] for row in rows], [images[row] for row in rows]
            longest_question = max((questions[row] for row in rows), key=len)
            features = self.tower.load_features(batch_images) if self.tower and images[0] is not None else []
            if self.tower and features and (prompts := self.tower.build_prompts(batch_texts, features)):
                prompt_length = max(map(len, prompts))
                self._check_prompt_length(prompt_length, longest_question)
                groups = group_indices(map(id, features)).values()
                row_length = prompt_length + max(answer_length, self.generation.max_new_tokens)
                if (always_pack or len(groups) < len(rows)) and self._can_pack(batch_images[0], row_length):
                    sequences = [part for group in groups for part in split_batches(group, MAX_ROWS_PER_SEQUENCE)]
                    yield (
                        rows,
                        [
                            PromptTree(features[indices[0]], {index: prompts[index] for index in indices})
                            for indices in sequences
                        ],
                    )
                    continue
                inputs = self.tower.collate(prompts, features)
            else:
                inputs = self._process_batch(batch_texts, batch_images)
                if "input_ids" in inputs:
                    self._check_prompt_length(inputs["input_ids"].shape[1], longest_question)
            yield rows, move_to_model(inputs, self.model)

    def _check_prompt_length(self, length: int, question: str) -> None:
        max_length = getattr(self.model.config.get_text_config(), "max_position_embeddings", math.inf)
        if length + self.generation.max_new_tokens > max_length:
            raise ZsvqaError(
                f"{self.name} accepts {max_length:,} tokens, too few for the question {question[:80]!r} with its "
                "image and completion. Shorten it, or reduce the image size with `processor_options=`."
            )

    def _process_batch(self, texts: list[str], images: list[Any]) -> dict[str, Any]:
        """Build the inputs with the processor alone."""
        if images[0] is None:
            if not self.processor.chat_template or self.model.config.is_encoder_decoder:
                raise ZsvqaError(f"{self.name} needs an image. Omit `no_images=True`, or name a chat model.")
            return process_text_batch(self.processor, texts)
        decoded = list(map(open_rgb, images))
        try:
            if self.processor.chat_template:
                return process_chat_batch(self.processor, texts, decoded)
            with translate_load_errors(self.name, VLM_HINT):  # Pix2Struct's processor downloads a font
                inputs = self.processor(images=decoded, text=texts, return_tensors="pt")
        except (ValueError, ArithmeticError, ZsvqaError):
            for text, image, pixels in zip(texts, images, decoded, strict=True):  # find the image that caused it
                with translate_processor_errors(image):
                    if self.processor.chat_template:
                        process_chat_batch(self.processor, [text], [pixels])
                    elif not getattr(self.processor.image_processor, "is_vqa", False):
                        self.processor.image_processor(pixels)
            raise
        return {name: value for name, value in inputs.items() if name != "labels"}

    def _create_overflow_error(self) -> ZsvqaError:
        if self.model.dtype == torch.float32:
            return ZsvqaError(f"The logits of {self.name} are not finite, even in fp32. Check its weights.")
        return ZsvqaError(f"The logits of {self.name} are not finite in {self.model.dtype}. Pass `fp32=True`.")

    def _generate_packed(self, trees: list[PromptTree]) -> list[Completion]:
        assert self.packer
        try:
            tokens = self.packer.generate(trees, self.generation.max_new_tokens, self._end_tokens)
        except FloatingPointError:
            raise self._create_overflow_error() from None
        rows = sorted(tokens)
        texts = self.tokenizer.batch_decode([tokens[row] for row in rows], skip_special_tokens=True)
        return [self._create_completion(text, tokens[row][-1]) for row, text in zip(rows, texts, strict=True)]

    def _create_completion(self, text: str, last_id: int) -> Completion:
        return Completion(text.strip(), last_id not in self._special_tokens and last_id not in self._end_tokens)

    def _compute_packed_losses(self, trees: list[PromptTree], answers: list[list[int]], targets: Tensor) -> Tensor:
        """Return the loss at each of the padded `targets`, which are on the host."""
        assert self.packer
        losses = self.packer.compute_losses(self.packer.collate(trees, answers))
        [indices] = (targets != IGNORE_INDEX).nonzero(as_tuple=True)
        return losses.new_zeros(len(targets)).index_copy(0, move_to_device(indices, losses.device), losses)

    def _escape_special_tokens(self, text: str) -> str:
        """Break up special tokens in `text`, so that a literal `<image>` does not request a second image."""
        for token in [*self._special_tokens.values(), str(getattr(self.processor, "image_token", "<image>"))]:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def _generate(self, inputs: dict[str, Any], *, beams: int) -> list[Completion]:
        beam_options = {"num_return_sequences": beams, "length_penalty": 0.0} if beams > 1 else {}
        finite_flags = []

        def record_finiteness(input_ids: Tensor, scores: Tensor) -> Tensor:
            finite_flags.append(scores.amax(-1).isfinite().all())  # read after the last step
            return scores

        output = self._generator.generate(
            **inputs,
            max_new_tokens=self.generation.max_new_tokens,
            do_sample=False,
            num_beams=beams,
            logits_processor=[record_finiteness],
            **beam_options,
        )
        if not torch.stack(finite_flags).all():
            raise self._create_overflow_error()
        texts = self.tokenizer.batch_decode(output, skip_special_tokens=True)
        # Depending on the model, the output starts with the full prompt, some of its control tokens, or neither.
        if (prompts := inputs.get("decoder_input_ids", inputs.get("input_ids"))) is not None:
            prompts = self.tokenizer.batch_decode(prompts.repeat_interleave(beams, 0), skip_special_tokens=True)
            texts = [text.removeprefix(prompt) for text, prompt in zip(texts, prompts, strict=True)]
        return list(map(self._create_completion, texts, output[:, -1].tolist()))

    @cached_property
    def _end_tokens(self) -> list[int]:
        """The token ids that stop generation."""
        if self.model.config.model_type == "blip":
            return [self.model.config.text_config.sep_token_id]
        end_ids = self.model.generation_config.eos_token_id
        return [end_ids] if isinstance(end_ids, int) else list(end_ids or ())

    @cached_property
    def _answer_format(self) -> tuple[str, int]:
        """The whitespace before an answer and the id of its end token, according to the chat template."""
        space, following = "" if self.model.config.is_encoder_decoder or self._is_prefix_lm else " ", []
        if self.processor.chat_template:
            prompt, before, after = render_answer_context(self.processor)
            space = gap if (gap := before.removeprefix(prompt)).isspace() else ""
            following = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        if not (end_ids := [token for token in following if token in self._end_tokens] or self._end_tokens):
            raise ZsvqaError(
                f"{self.name} has no end-of-sequence token. Set eos_token_id in its generation_config.json."
            )
        return space, end_ids[0]

    @property
    def _is_prefix_lm(self) -> bool:
        """Whether attention is bidirectional over the prompt and causal only over the answer, as in PaliGemma."""
        return self.model.config.model_type == "paligemma"

    def _compute_answer_logits(self, inputs: dict[str, Any], targets: Tensor) -> Tensor:
        """Return [rows, answer tokens, vocabulary]. Prompts are left-padded, so these are the last positions."""
        if self.model.config.is_encoder_decoder:
            if (forced_id := self.model.generation_config.forced_bos_token_id) is None:
                return self.model(**inputs, labels=targets, use_cache=False).logits
            labels = torch.nn.functional.pad(targets, (1, 0), value=forced_id)  # Florence-2 generates it first
            return self.model(**inputs, labels=labels, use_cache=False).logits[:, 1:]
        if self.model.config.model_type == "blip":  # rewrite the prompt as BLIP's `generate` does
            inputs |= {name: inputs[name][:, :-1] for name in list_per_token_inputs(inputs)}
            inputs["input_ids"][:, 0] = self.model.config.text_config.bos_token_id
        answer_ids = targets[:, :-1].masked_fill(targets[:, :-1] == IGNORE_INDEX, self.tokenizer.pad_token_id)
        for name in list_per_token_inputs(inputs):
            added = (
                answer_ids if name == "input_ids" else inputs[name][:, -1:].repeat_interleave(answer_ids.shape[1], 1)
            )
            if name == "token_type_ids" and self._is_prefix_lm:
                added = torch.ones_like(answer_ids)
            inputs[name] = torch.cat([inputs[name], added], 1)
        # Pass indices rather than a count: for a slice, torch would copy the output layer's weights for each row.
        memory_options = {
            "logits_to_keep": torch.arange(-targets.shape[1], 0, device=targets.device),
            "use_cache": False,
        }
        forward_parameters = inspect.signature(self.model.forward).parameters
        output = self.model(
            **inputs, **{name: value for name, value in memory_options.items() if name in forward_parameters}
        )
        return output.logits[:, -targets.shape[1] :]
