"""Completions and likelihoods, compared with unbatched `transformers` in fp32."""

import shutil
import string
from collections import ChainMap

import pytest
import torch
import transformers as hf
from PIL import Image
from support.tiny_vlms import load_vlm

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.digests import hash_file, pin_digests
from zsvqa_hf.text.matching import normalize_lenient
from zsvqa_hf.vlm.prompting import Generation

CHAT_MODELS = ["smolvlm", "llava", "llava_next", "qwen2_vl", "qwen3_vl", "gemma3"]
QUESTIONS = ["what color", "how many are there on the left?", "is it", "what color", " the lagoon\n", "is it"]
ANSWERS = ["red", "shower curtain", "2", "doesnotapply", "a", "no"]
IMAGE_INDICES = [0, 0, 0, 1, 1, 2]  # the image of each question
REQUIRES_ENCODER_OUTPUTS = pytest.mark.skipif(
    not hasattr(hf.GenerationMixin, "_supports_mm_encoder_outputs"), reason="this transformers takes only pixels"
)


def load_reference(name):
    config = hf.AutoConfig.from_pretrained(name)
    return getattr(hf, config.architectures[0]).from_pretrained(name), hf.AutoProcessor.from_pretrained(name)


def build_reference_inputs(processor, question, path, answer=None):
    if not processor.chat_template:
        return processor(images=Image.open(path), text=question, return_tensors="pt")
    turns = [{"role": "user", "content": [{"type": "image", "path": path}, {"type": "text", "text": question}]}]
    if answer:
        turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    return processor.apply_chat_template(
        turns, add_generation_prompt=not answer, tokenize=True, return_dict=True, return_tensors="pt"
    )


@pytest.mark.parametrize(
    "architecture", [*CHAT_MODELS, "paligemma", "blip", "blip_vqa", "pix2struct", "pix2struct_vqa"]
)
@pytest.mark.slow
def test_batched_generation_matches_reference_generate(tiny_vlm, image_paths, small_pix2struct, architecture):
    paths, (model, processor), expected = (
        [image_paths[i] for i in IMAGE_INDICES],
        load_reference(tiny_vlm(architecture)),
        [],
    )
    for question, path in zip(QUESTIONS, paths, strict=True):
        inputs = build_reference_inputs(processor, question, path)
        inputs.pop("labels", None)
        [output] = model.generate(**inputs, max_new_tokens=5, do_sample=False)
        prompt = processor.decode(inputs.get("decoder_input_ids", inputs.get("input_ids", [[]]))[0], True)
        expected.append(processor.decode(output, True).removeprefix(prompt).strip())
    assert [completion.text for completion in load_vlm(tiny_vlm(architecture)).generate(QUESTIONS, paths)] == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize("architecture", CHAT_MODELS)
@pytest.mark.slow
def test_log_likelihood_covers_only_assistant_turn(tiny_vlm, image_paths, architecture):
    paths, (model, processor), expected = (
        [image_paths[i] for i in IMAGE_INDICES],
        load_reference(tiny_vlm(architecture)),
        [],
    )
    for question, path, answer in zip(QUESTIONS, paths, ANSWERS, strict=True):
        inputs = build_reference_inputs(processor, question, path, answer)
        labels = inputs["input_ids"].clone()
        labels[:, : build_reference_inputs(processor, question, path)["input_ids"].shape[1]] = -100
        labels[:, -1] = -100  # the line break after the turn
        assert processor.decode(labels[labels >= 0]) == f" {answer}<end>"
        expected.append(-model(**inputs, labels=labels).loss.item() * (labels >= 0).sum().item())
    wrapper = load_vlm(tiny_vlm(architecture))
    assert wrapper.compute_log_likelihoods(QUESTIONS, paths, ANSWERS).tolist() == pytest.approx(expected, rel=1e-4)
    wrapper.tower = None
    assert wrapper.compute_log_likelihoods(QUESTIONS, paths, ANSWERS).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_paligemma_attends_causally_over_answer(tiny_vlm, image_paths):
    model, processor = load_reference(tiny_vlm("paligemma"))
    inputs = processor(images=Image.open(image_paths[0]), text="what color", suffix="red", return_tensors="pt")
    expected = -model(**inputs).loss.item() * len("red.")
    likelihood = load_vlm(tiny_vlm("paligemma")).compute_log_likelihoods(["what color"], image_paths[:1], ["red"])
    assert likelihood.item() == pytest.approx(expected, rel=1e-4)


@REQUIRES_ENCODER_OUTPUTS
@pytest.mark.parametrize("architecture", CHAT_MODELS)
@pytest.mark.slow
def test_each_image_is_decoded_once(tiny_vlm, image_paths, architecture, monkeypatch):
    model, opened, original_open = load_vlm(tiny_vlm(architecture), prompt="Question: {question}"), [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or original_open(path))
    for start in 0, 2, 4:
        model.generate(QUESTIONS[start : start + 2], [image_paths[i] for i in IMAGE_INDICES[start : start + 2]])
    assert opened == image_paths


def test_template_with_trailing_image_falls_back_to_processor(tiny_vlm, image_paths, tmp_path):
    model, processor = load_reference(tiny_vlm("llava"))
    processor.chat_template = "{{ messages[0].content[1].text }}<image>:"
    for part in model, processor:
        part.save_pretrained(tmp_path)
    wrapper = load_vlm(str(tmp_path))
    completions = wrapper.generate(QUESTIONS[:3], image_paths)
    wrapper.tower = None
    assert completions == wrapper.generate(QUESTIONS[:3], image_paths)


def test_completion_at_token_limit_is_marked_truncated(tiny_vlm, image_paths):
    model = load_vlm(tiny_vlm("llava"))
    completions = model.generate(QUESTIONS[:3], image_paths)
    assert all(completion.truncated for completion in completions)
    model = load_vlm(tiny_vlm("llava"))
    model.model.generation_config.eos_token_id = model.tokenizer.encode(completions[0].text)[1]
    assert [completion.truncated for completion in model.generate(QUESTIONS[:3], image_paths)][:2] == [False, True]


def test_long_question_is_batched_separately_and_overlong_question_is_rejected(tiny_vlm, image_paths):
    model, shapes = load_vlm(tiny_vlm("llava")), []
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    model.compute_log_likelihoods(["is it", "why " * 300, "what"], image_paths, ANSWERS[:3])
    assert [(rows, width > 100) for rows, width in shapes] == [(2, False), (1, True)]
    with pytest.raises(ZsvqaError, match="accepts 512 tokens, too few for the question 'why why"):
        load_vlm(tiny_vlm("blip")).generate(["why " * 300], image_paths[:1])


def test_special_tokens_in_question_are_escaped(tiny_vlm, image_paths):
    model = load_vlm(tiny_vlm("llava"), prompt="{0} {question}")
    assert model.generate(["<image> {x}"], image_paths[:1]) == model.generate(["< image> {x}"], image_paths[:1])


def test_model_without_instruction_tuning_defaults_to_raw_question(tiny_vlm):
    assert load_vlm(tiny_vlm("blip_vqa"), prompt=Generation().prompt).generation.prompt == "{question}"


def test_non_generative_checkpoint_is_rejected(tiny_vlm):
    with pytest.raises(ZsvqaError, match="is a BlipForImageTextRetrieval, which does not generate text"):
        load_vlm(tiny_vlm("blip_retrieval"))


@pytest.mark.slow
def test_pretrained_smolvlm_uses_each_image_of_batch(tmp_path):
    paths = [str(tmp_path / f"{color}.png") for color in ("red", "blue")]
    for path, color in zip(paths, ("red", "blue"), strict=True):
        Image.new("RGB", (40, 30), color).save(path)
    options = {"prompt": Generation().prompt, "processor_options": {"do_image_splitting": False}}
    model = load_vlm("HuggingFaceTB/SmolVLM-256M-Instruct", **options)
    completions = model.generate(["What color is this?", "What is the color of the whole picture?"], paths)
    assert [(normalize_lenient(completion.text), completion.truncated) for completion in completions] == [
        ("red", False),
        ("blue", False),
    ]


def test_checkpoint_repetition_penalty_is_ignored(tiny_vlm, image_paths):
    model, processor = load_reference(tiny_vlm("qwen2_5_vl"))
    inputs = build_reference_inputs(processor, string.printable[:90], image_paths[0])
    penalized, greedy = (
        processor.decode(model.generate(**inputs, max_new_tokens=5, **options)[0, -5:], True).strip()
        for options in ({}, {"repetition_penalty": 1.0})
    )
    [completion] = load_vlm(tiny_vlm("qwen2_5_vl")).generate([string.printable[:90]], image_paths[:1])
    assert completion.text == greedy != penalized


def test_forced_end_token_does_not_hide_truncation(tiny_vlm, image_paths):
    assert load_vlm(tiny_vlm("florence2")).generate(["what"], image_paths[:1])[0].truncated


@pytest.mark.parametrize("row_count", [1, 2], ids=["unpacked", "packed"])
def test_non_finite_logits_raise_error_that_names_fp32(tiny_vlm, image_paths, row_count):
    model, rows = load_vlm(tiny_vlm("llava")), (QUESTIONS[:row_count], image_paths[:1] * row_count)
    model.model.half()
    model.generate(*rows)
    model.model.get_decoder().norm.weight.fill_(6e4)
    with pytest.raises(ZsvqaError, match=r"not finite.*`fp32=True`"):
        model.generate(*rows)
    with pytest.raises(ZsvqaError, match=r"not finite.*`fp32=True`"):
        model.compute_log_likelihoods(*rows, ANSWERS[:row_count])


def test_question_without_image_matches_text_only_chat(tiny_vlm):
    (model, processor), expected = load_reference(tiny_vlm("qwen2_vl")), []
    for question in QUESTIONS[:2]:
        inputs = processor.tokenizer(f"user: {question}<end>\nassistant:", return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=5)
        expected.append(processor.decode(output[0, inputs["input_ids"].shape[1] :], True).strip())
    [completions] = load_vlm(tiny_vlm("qwen2_vl")).generate_batches(QUESTIONS[:2], [None, None])
    assert [completions[row].text for row in range(2)] == expected
    with pytest.raises(ZsvqaError, match="needs an image"):
        load_vlm(tiny_vlm("blip")).generate(["what"], [None])


@pytest.mark.parametrize("has_tower", [True, False])
def test_processor_error_names_image_file(tiny_vlm, image_paths, tmp_path, has_tower):
    model = load_vlm(tiny_vlm("qwen2_vl"))
    model.tower = model.tower if has_tower else None
    Image.new("RGB", (900, 2)).save(tmp_path / "strip.png")
    with pytest.raises(ZsvqaError, match=r"rejects .*strip\.png: .*aspect ratio"):
        model.generate(["what", "what"], [image_paths[0], str(tmp_path / "strip.png")])


@pytest.mark.slow
def test_batches_follow_free_memory_and_shrink_when_it_runs_out(tiny_vlm, image_paths, monkeypatch):
    model, paths = load_vlm(tiny_vlm("llava")), [image_paths[index] for index in IMAGE_INDICES]
    expected, generate = dict(enumerate(model.generate(QUESTIONS, paths))), model.generate

    def generate_two_rows(questions, images):
        if len(questions) > 2:
            raise torch.OutOfMemoryError
        return generate(questions, images)

    monkeypatch.setattr(model, "generate", generate_two_rows)
    for free_bytes, batch_sizes in (1 << 30, [6]), (1 << 20, [3, 2, 1]):
        monkeypatch.setattr("zsvqa_hf.vlm.batching.get_free_memory", lambda _, size=free_bytes: size)
        batches = list(model.generate_batches(QUESTIONS, paths))
        assert list(map(len, batches)) == batch_sizes
        assert dict(ChainMap(*batches)) == expected


@REQUIRES_ENCODER_OUTPUTS
@pytest.mark.slow
def test_image_replaced_after_hashing_is_not_cached(tiny_vlm, image_paths, empty_cache, tmp_path):
    tower, path = load_vlm(tiny_vlm("smolvlm")).tower, shutil.copyfile(image_paths[0], str(tmp_path / "image.png"))
    with pin_digests([path]):
        shutil.copyfile(image_paths[1], path)
        with pytest.raises(ZsvqaError, match="changed while it was being read"):
            tower.fill_cache([path])
    assert tower.cache.get(hash_file(image_paths[0])) is None
