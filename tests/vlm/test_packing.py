"""Packed sequences, compared with one sequence for each row in fp32."""

import pytest
import torch
from support.tiny_vlms import load_vlm

from zsvqa_hf.vlm.packing import PackedDecoder

pytestmark = pytest.mark.slow

QUESTIONS = ["what color", "is it", "how many are there on the left?", "what color", "what", "is it", "what color"]
ANSWERS = ["red", "shower curtain", "2", "doesnotapply", "a", "no", "blue"]
IMAGE_INDICES = [0, 1, 0, 1, 0, 2, 0]


def compute_results(vlm, paths):
    """Return the completions, the likelihoods, the gradients and the number of sequences in the last pass."""
    shapes, decoder = [], vlm.model.get_decoder().requires_grad_()
    completions = vlm.generate(QUESTIONS, paths)
    with vlm.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        likelihoods = vlm.compute_log_likelihoods(QUESTIONS, paths, ANSWERS)
    return completions, likelihoods, torch.autograd.grad(likelihoods.mean(), list(decoder.parameters())), shapes[-1][0]


@pytest.mark.parametrize("architecture", ["smolvlm", "llava", "llava_onevision", "internvl", "qwen2_5_vl", "qwen3_vl"])
def test_packed_completions_losses_and_gradients_equal_unpacked(tiny_vlm, image_paths, architecture):
    vlm, paths = load_vlm(tiny_vlm(architecture)), [image_paths[index] for index in IMAGE_INDICES]
    # A second end token makes the rows finish at different steps.
    second_token = vlm.tokenizer.encode(load_vlm(tiny_vlm(architecture)).generate(QUESTIONS[:1], paths[:1])[0].text)[1]
    vlm.model.generation_config.eos_token_id = [vlm.tokenizer.eos_token_id, second_token]
    completions, likelihoods, gradients, sequence_count = compute_results(vlm, paths)
    vlm.packer = None
    expected = compute_results(vlm, paths)
    assert (sequence_count, expected[3]) == (3, len(QUESTIONS))
    assert completions == expected[0]
    torch.testing.assert_close((likelihoods, gradients), expected[1:3], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5", "paligemma", "llava_sliding"])
def test_model_with_other_attention_is_not_packed(tiny_vlm, image_paths, architecture, monkeypatch):
    monkeypatch.delattr(PackedDecoder, "generate")
    vlm = load_vlm(tiny_vlm(architecture))
    questions = ["is it", "why " * 20]
    expected = [vlm.generate([question], image_paths[:1])[0] for question in questions]
    assert vlm.generate(questions, image_paths[:1] * 2) == expected


def test_bidirectional_image_attention_is_detected_in_half_precision(tiny_vlm, image_paths, monkeypatch):
    monkeypatch.setattr("zsvqa_hf.vlm.packing._HALF_TOLERANCE", float("inf"))
    for architecture, expected in ("gemma3", False), ("llava", True):
        vlm = load_vlm(tiny_vlm(architecture))
        assert vlm.packer.verify(image_paths[0], vlm.model.bfloat16()) == expected


def test_model_that_mixes_tokens_outside_attention_is_not_packed(tiny_vlm, image_paths):
    vlm = load_vlm(tiny_vlm("llava"))
    assert vlm.packer.verify(image_paths[0], vlm.model)
    vlm.model.get_decoder().layers[0].mlp.register_forward_hook(lambda _, args, output: output.cumsum(1))
    assert not vlm.packer.verify(image_paths[0], vlm.model)


@pytest.mark.parametrize("architecture", ["smolvlm", "llava", "qwen2_5_vl"])
@pytest.mark.parametrize("image_indices", [IMAGE_INDICES, [0, 1, 2]])
def test_static_batch_has_padded_shapes_and_unpacked_loss(tiny_vlm, image_paths, architecture, image_indices):
    vlm, row_count = load_vlm(tiny_vlm(architecture)), len(image_indices)
    rows = QUESTIONS[:row_count], [image_paths[index] for index in image_indices], ANSWERS[:row_count]
    weights = list(vlm.model.get_decoder().layers.requires_grad_().parameters())
    batch = vlm.collate_static_batch(*rows)
    assert batch["branch_ids"].shape[1] % 32 == len(batch["targets"]) % 32 == 0
    loss = vlm.compute_static_loss(batch)
    vlm.packer = None
    expected = -vlm.compute_log_likelihoods(*rows).sum()
    results = [(value, torch.autograd.grad(value / row_count, weights)) for value in (loss, expected)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_vl", "paligemma"])
def test_model_that_merges_images_itself_has_no_static_batch(tiny_vlm, image_paths, architecture):
    assert load_vlm(tiny_vlm(architecture)).collate_static_batch(QUESTIONS[:2], image_paths[:2], ANSWERS[:2]) is None
