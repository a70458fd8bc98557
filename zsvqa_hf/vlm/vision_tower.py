"""Encoding each image once, however many questions a vision-language model is asked about it.

Decoding, the processor and the frozen vision tower reduce an image to a few tensors: the tower's features, which the
model accepts as `mm_encoder_outputs`, and the processor's tokens for the image with a placeholder text. Each question's
tokens replace that placeholder.
"""

import copy
import inspect
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, get_args

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from zsvqa_hf.encoders.cache import CachedBlobs, hash_images
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.images import ImageInput, open_rgb
from zsvqa_hf.io.progress import split_batches
from zsvqa_hf.runtime.devices import PRECISION_NAMES
from zsvqa_hf.vlm.processing import (
    Tensors,
    build_conversation,
    list_per_token_inputs,
    move_to_device,
    move_to_model,
    process_chat_batch,
    tokenize_conversations,
    translate_processor_errors,
)
from zsvqa_hf.vlm.prompting import BATCH_SIZE, group_indices

_PLACEHOLDER_TEXT = "What"
GRID = "image_grid_thw"  # the only input of the tower that the text model reads too, for its positions
_MAX_IMAGES_PER_PASS, _MAX_IMAGES_PER_CPU_PASS = 16, 2  # on a CPU, larger activations overflow its cache
_FEATURES, _DEEPSTACK = "pooler_output", "deepstack_features"
# With any other output type, the text model reads tower outputs that are not cached.
_SUPPORTED_OUTPUTS = {"tuple", "BaseModelOutputWithPooling", "BaseModelOutputWithDeepstackFeatures"}


def _get_image_key(image: ImageInput) -> object:
    """Return a key that is equal for the same path or the same pixels."""
    return (image.mode, image.size, image.tobytes()) if isinstance(image, Image.Image) else image


class VisionTower:
    """The frozen image encoder of a VLM, with its feature cache. `weights_fingerprint` is part of the cache key."""

    def __init__(self, model: Any, processor: Any, weights_fingerprint: str) -> None:
        self._model, self._processor = model, processor
        self._get_image_features = model.base_model.get_image_features
        self._parameter_names = set(inspect.signature(self._get_image_features).parameters)
        self._placeholder_ids = _tokenize(processor, {_PLACEHOLDER_TEXT})[_PLACEHOLDER_TEXT]
        fingerprint = hash_json("vision tower", weights_fingerprint, processor.to_json_string(), self._placeholder_ids)
        if call_options := vars(processor).get("images_kwargs"):  # the processor's JSON omits them
            fingerprint = hash_json(fingerprint, call_options)
        self.cache = CachedBlobs(fingerprint, {"precision": PRECISION_NAMES[model.dtype]})
        self._last_batch: dict[object, Tensors] = {}
        self._prefetched: dict[object, Future[Tensors]] = {}
        self._prefetched_tokens: deque[tuple[set[str], Future[dict[str, list[int]]]]] = deque(maxlen=2)

    @staticmethod
    def is_separable(model: Any, processor: Any) -> bool:
        """Return whether the model accepts the tower's output instead of pixels, and needs only what is cached."""
        get_features = getattr(model.base_model, "get_image_features", None)
        takes_features = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
        is_chat = processor.chat_template and not model.config.is_encoder_decoder
        if not (get_features and takes_features and is_chat and hasattr(model.config, "image_token_id")):
            return False
        signature = inspect.signature(get_features)
        outputs = get_args(signature.return_annotation) or [signature.return_annotation]
        inputs = process_chat_batch(processor, [_PLACEHOLDER_TEXT], [Image.new("RGB", (224, 224))])
        return (
            {getattr(output, "__name__", output) for output in outputs} <= _SUPPORTED_OUTPUTS
            and "input_ids" not in signature.parameters  # such a tower depends on the question
            and "position_ids" not in inputs  # they cannot be spliced
            and set(inputs) <= {*list_per_token_inputs(inputs), *signature.parameters}
        )

    def fill_cache(self, paths: Sequence[str]) -> None:
        """Encode and cache these images, for training. Prediction visits each image once, so it only reads."""

        def encode_images(missing_paths: list[str]) -> list[bytes]:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                processed = list(pool.map(partial(_preprocess, self._thread_processor), missing_paths))
            return list(map(_serialize, self._encode(processed)))

        self.cache.fill(paths, encode_images, chunk_size=BATCH_SIZE)

    def prefetch(self, images: Sequence[ImageInput], pool: Executor) -> None:
        """Start reading or preprocessing these images in `pool`, for a later `load_features`."""
        missing = {
            key: image
            for image in images
            if (key := _get_image_key(image)) not in self._prefetched and key not in self._last_batch
        }
        paths = [key for key in missing if isinstance(key, str)]
        digests: dict[object, bytes] = dict(zip(paths, hash_images(paths) if paths else [], strict=True))
        for key, image in missing.items():
            self._prefetched[key] = pool.submit(self._read_image, self._thread_processor, image, digests.get(key))

    def prefetch_tokens(self, texts: set[str], pool: Executor) -> None:
        """Start tokenizing these texts in `pool`, for a later `build_prompts`. The last two calls are retained."""
        self._prefetched_tokens.append((texts, pool.submit(_tokenize, self._thread_processor, texts)))

    def cancel_prefetching(self) -> None:
        """Discard what was prefetched but not used."""
        self._prefetched_tokens.clear()
        while self._prefetched:
            self._prefetched.popitem()[1].cancel()

    def load_features(self, images: Sequence[ImageInput]) -> list[Tensors]:
        """Return each image's tensors from the previous batch, else from the feature cache, else from the tower.

        Equal images get the same object.
        """
        keys = list(map(_get_image_key, images))
        loaded = {key: self._last_batch[key] for key in keys if key in self._last_batch}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            self.prefetch(images, pool)
            futures = {key: self._prefetched.pop(key) for key in dict.fromkeys(keys) if key not in loaded}
            for chunk in split_batches(list(futures), _MAX_IMAGES_PER_PASS):
                loaded |= {key: futures.pop(key).result() for key in chunk}
                if unencoded := [key for key in chunk if _FEATURES not in loaded[key]]:
                    loaded.update(zip(unencoded, self._encode([loaded[key] for key in unencoded]), strict=True))
        self._last_batch = loaded
        return [loaded[key] for key in keys]

    def build_prompts(self, texts: Sequence[str], images: Sequence[Tensors]) -> list[list[int]] | None:
        """Return each row's token ids, or None if splicing would not reproduce the processor's tokens."""
        futures = [future for prefetched, future in self._prefetched_tokens if prefetched.issuperset(texts)]
        tokens = futures[0].result() if futures else _tokenize(self._processor, set(texts))
        prompts = [self._splice(image, tokens[text]) for image, text in zip(images, texts, strict=True)]
        return prompts if all(prompts) else None

    def build_row(self, prompt: list[int], image: Tensors) -> Tensors:
        """Return the per-token inputs of one prompt. Text tokens have the values of the placeholder's last token."""
        return {
            name: torch.cat([image[name][0], image[name][0, -1].expand(len(prompt))])[: len(prompt)]
            for name in list_per_token_inputs(image)
        } | {"input_ids": torch.tensor(prompt)}

    def collate(self, prompts: Sequence[list[int]], images: Sequence[Tensors]) -> dict[str, Any]:
        """Return a left-padded batch with one sequence for each prompt."""
        rows = [self.build_row(prompt, image) for prompt, image in zip(prompts, images, strict=True)]
        padding = {"input_ids": self._processor.tokenizer.pad_token_id}
        inputs: dict[str, Any] = {
            name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, padding.get(name, 0), "left")
            for name in rows[0]
        }
        if GRID in images[0]:
            inputs[GRID] = torch.cat([image[GRID] for image in images])
        return inputs | self._collate_features(images)

    def embed_images(self, input_ids: Tensor, images: Sequence[Tensors]) -> dict[str, Any]:
        """Return the model inputs of `input_ids`, with one image for each sequence.

        The features are merged into the embeddings here, because the model's own merge waits for the device.
        """
        if _DEEPSTACK in images[0]:  # the model adds those features to the hidden states of several layers
            return {"input_ids": input_ids} | self._collate_features(images)
        features = _flatten_features([move_to_device(image[_FEATURES], input_ids.device) for image in images])
        is_image = (input_ids == self._model.config.image_token_id)[..., None]
        embeddings = self._model.get_input_embeddings()(input_ids)
        return {"inputs_embeds": embeddings.masked_scatter(is_image, features)}

    def _collate_features(self, images: Sequence[Tensors]) -> dict[str, Any]:
        """Return the model input that replaces the pixels of one image for each sequence."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        device = self._model.device
        features: Any = [move_to_device(image[_FEATURES], device) for image in images]
        output = BaseModelOutputWithPooling(pooler_output=torch.cat(features, 1) if features[0].ndim == 3 else features)
        if _DEEPSTACK in images[0]:
            stacks = [move_to_device(image[_DEEPSTACK], device) for image in images]  # [layers, tokens, hidden]
            output[_DEEPSTACK] = [list(layer) for layer in zip(*stacks, strict=True)]
        return {"mm_encoder_outputs": {"image": output}}

    @cached_property
    def _thread_processor(self) -> Any:
        """A copy that never pads: changing a tokenizer's padding while another thread uses it is an error."""
        processor = copy.deepcopy(self._processor)
        processor.tokenizer(_PLACEHOLDER_TEXT)  # resets the copied padding state
        return processor

    def _splice(self, image: Tensors, tokens: list[int]) -> list[int]:
        """Replace the suffix that the image's tokens share with the placeholder prompt by that of `tokens`."""
        expanded, suffix_length = image["input_ids"][0].tolist(), 0
        while (
            suffix_length < min(len(self._placeholder_ids), len(expanded))
            and expanded[~suffix_length] == self._placeholder_ids[~suffix_length]
        ):
            suffix_length += 1
        prefix_length = len(self._placeholder_ids) - suffix_length
        if tokens[:prefix_length] != self._placeholder_ids[:prefix_length]:
            return []
        return expanded[: len(expanded) - suffix_length] + tokens[prefix_length:]

    def _read_image(self, processor: Any, image: ImageInput, digest: bytes | None) -> Tensors:
        """Return the cached features of `image`, or else the tower's inputs."""
        if digest and (blob := self.cache.get(digest)):
            return safetensors.torch.load(blob)
        return _preprocess(processor, image)

    def _encode(self, processed: Sequence[Tensors]) -> list[Tensors]:
        encoded = [
            {name: item[name] for name in {*list_per_token_inputs(item), GRID} & set(item)} for item in processed
        ]
        names = sorted(self._parameter_names & set(processed[0]))
        groups = group_indices(tuple(item[name].shape[1:] for name in names) for item in processed).values()
        pass_size = _MAX_IMAGES_PER_CPU_PASS if self._model.device.type == "cpu" else _MAX_IMAGES_PER_PASS
        for rows in [part for group in groups for part in split_batches(group, pass_size)]:
            pixels = move_to_model(
                {name: torch.cat([processed[row][name] for row in rows]) for name in names}, self._model
            )
            with torch.no_grad(), torch.autocast(self._model.device.type, enabled=False):
                output = self._get_image_features(**pixels, return_dict=True)
            counts = [int((encoded[row]["input_ids"] == self._model.config.image_token_id).sum()) for row in rows]
            for row, part in zip(rows, _flatten_features(output[_FEATURES]).split(counts), strict=True):
                # Three dimensions mean that the model takes one tensor, and two that it takes a list.
                encoded[row][_FEATURES] = part[None] if isinstance(output[_FEATURES], Tensor) else part
            if layers := output.get(_DEEPSTACK):
                for row, part in zip(
                    rows, torch.stack(list(map(_flatten_features, layers))).split(counts, 1), strict=True
                ):
                    encoded[row][_DEEPSTACK] = part
        return encoded


def _tokenize(processor: Any, texts: set[str]) -> dict[str, list[int]]:
    conversations = [build_conversation(text) for text in texts]
    return dict(zip(texts, tokenize_conversations(processor, conversations)["input_ids"], strict=True))


def _preprocess(processor: Any, image: ImageInput) -> Tensors:
    decoded = open_rgb(image)
    with translate_processor_errors(image):
        return process_chat_batch(processor, [_PLACEHOLDER_TEXT], [decoded])


def _flatten_features(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Return [tokens, hidden]."""
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])


def _serialize(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
