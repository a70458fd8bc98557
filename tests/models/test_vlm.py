import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from support.launching import start_process, wait_for_process

from zsvqa_hf import Prepared, ZsvqaError, ask, predict, prepare, train
from zsvqa_hf.models import open_recipe
from zsvqa_hf.models.vlm import Batch, VlmRecipe
from zsvqa_hf.runs import Run
from zsvqa_hf.scoring.predictions import read_metadata
from zsvqa_hf.specs.training import ModelSpec
from zsvqa_hf.vlm.vision_tower import VisionTower

pytestmark = pytest.mark.slow

COLORS = ["red", "blue", "dark green"]
GENERATION_OPTIONS = {"prompt": "{question}", "max_new_tokens": 12}
JOB = GENERATION_OPTIONS | {"epochs": 8, "learning_rate": 4e-3, "lora_rank": 8}
ONE_EPOCH_JOB = JOB | {"epochs": 1}
ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The color can be inferred only from the image, and the question type only from the question."""
    directory, lines = tmp_path_factory.mktemp("colors"), ["question,answer,question_type,image"]
    for number in range(45):
        color = COLORS[number % 3]
        image = Image.new("RGB", (32 + number % 2 * 16, 32), color.replace(" ", ""))
        # The files differ, but too faintly to be near-duplicates, which would put each color in one split.
        image.putpixel(divmod(number, 8), tuple(value ^ 1 for value in image.getpixel((0, 0))))
        image.save(directory / f"{number}.png")
        rare = f" zo{'bdfgklmnp'[number // 5]}{'aeiou'[number % 5]}" * (number % 4 == 0)  # or there would be no split
        lines += [f"What color is the picture,{color},color,{number}.png", f"how many{rare},2,count,{number}.png"]
    (directory / "questions.csv").write_text("\n".join(lines))
    return Prepared.open(prepare(directory / "questions.csv", tmp_path_factory.mktemp("prepared"), images=directory))


@pytest.fixture(scope="module")
def run(tiny_vlm, data, tmp_path_factory):
    """A run whose base model's original directory was deleted."""
    directory = tmp_path_factory.mktemp("run")
    finished = train(
        data, "standard", shutil.copytree(tiny_vlm("smolvlm"), directory / "smol"), directory / "run", **JOB
    )
    shutil.rmtree(directory / "smol")
    return finished


def read_answers(path):
    return [row["answer"] for row in json.loads(path.read_text())]


def test_vlm_learns_from_image_and_question(run):
    assert run.metrics()["accuracy"] == 100


@pytest.mark.parametrize("architecture", ["llava", "qwen2_vl", "paligemma", "blip", "pix2struct_vqa"])
def test_other_architectures_learn_too(tiny_vlm, data, small_pix2struct, architecture, tmp_path):
    curve = train(
        data, "standard", tiny_vlm(architecture), tmp_path, **JOB | {"epochs": 2, "max_new_tokens": 2}
    ).record.curve
    assert curve[1].loss < curve[0].loss
    assert not [name for name in load_file(tmp_path / ADAPTER) if "vis" in name or "lm_head" in name]


@pytest.mark.parametrize(
    "architecture", ["llava_onevision", "internvl", "qwen2_5_vl", "qwen3_5", "gemma3", "florence2"]
)
def test_each_family_memorizes_rows_and_answers_them(tiny_vlm, image_paths, architecture):
    rows = Batch(["what color", "how many", "what color"], [image_paths[i] for i in (0, 0, 1)], ["aa", "2", "w b"])
    recipe = open_recipe(ModelSpec(tiny_vlm(architecture), **JOB), "standard", 0, 3, fp32=True)
    torch.manual_seed(0)
    network = recipe.build(None)
    optimizer = recipe.create_optimizer(network)
    for _ in range(100):
        optimizer.zero_grad()
        if (loss := recipe.compute_loss(network, rows)) < 0.6:  # every answer then has a probability above one half
            break
        loss.backward()
        optimizer.step()
    assert recipe.vlm.generate(rows.questions, rows.paths) == [(answer, False) for answer in rows.answers]


@pytest.mark.parametrize(("architecture", "token_count"), [("internvl", 4), ("llava_onevision", 26)])
def test_run_records_derived_prompt_and_disables_tiling(tiny_vlm, data, image_paths, architecture, token_count):
    model = ModelSpec(tiny_vlm(architecture))
    recipe = open_recipe(model, "standard", 0, 1)
    recipe.resolve_defaults(data, model, [])
    assert recipe.spec.options["prompt"] == "Question: {question}\nAnswer with a single word or a short phrase."
    [features] = recipe.vlm.tower.load_features(image_paths[:1])
    assert (features["input_ids"] == recipe.vlm.model.config.image_token_id).sum() == token_count


def test_score_warns_of_truncated_completions(zsvqa, run, tiny_vlm, data, tmp_path):
    truncated = train(data, "standard", tiny_vlm("smolvlm"), tmp_path, **ONE_EPOCH_JOB | {"max_new_tokens": 1})

    def get_warning_codes(directory):
        result = json.loads(zsvqa("score", "--data", data.root, "--pred_ann", directory, "--json").out)
        return [warning["code"] for warning in result["warnings"]]

    assert "truncated_predictions" in get_warning_codes(truncated.root)
    assert "truncated_predictions" not in get_warning_codes(run.root)


def test_peft_loads_saved_adapter(run, data):
    config = json.loads(run.get_file("adapter_config.json").read_text())
    base = run.root / config["base_model_name_or_path"]
    model = peft.PeftModel.from_pretrained(hf.AutoModelForImageTextToText.from_pretrained(base), run.root)
    processor = hf.AutoProcessor.from_pretrained(base, do_image_splitting=False)
    for row in data.read("standard", "validation").slice(0, 6).to_pylist():
        content = [{"type": "image", "path": row["image"]["path"]}, {"type": "text", "text": row["question"]}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        assert processor.decode(model.generate(**inputs, max_new_tokens=12)[0]).endswith(f": {row['answer']}<end>")


def test_run_contains_no_local_path(run):
    assert not [path.name for path in run.root.glob("*.json") if str(run.root.parent) in path.read_text()]


def test_predict_and_ask_reproduce_run_predictions(run, data, tmp_path, monkeypatch):
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "empty"))
    output = predict(shutil.copytree(run.root, tmp_path / "copy"), data, tmp_path / "answers.json")
    assert read_answers(output) == read_answers(run.get_predictions_path())
    assert read_metadata(output).trained_on == "standard"

    result = ask(run.root, Image.new("RGB", (32, 32), "darkgreen"), "What color is the picture", top=3)
    best, *others = result.answers
    assert (best.answer, best.unseen) == ("dark green", False)
    assert len(others) == 2
    assert 0 < others[1].probability <= others[0].probability
    assert sum(answer.probability for answer in result.answers) <= 1.01


def test_predict_accepts_external_adapter(tiny_vlm, data, tmp_path):
    """The adapter also changes the vision tower, whose unadapted output is in the cache."""
    train(data, "standard", tiny_vlm("llava"), tmp_path / "fills the cache", fp32=True, **ONE_EPOCH_JOB)
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["q_proj", "fc1"], init_lora_weights=False, lora_alpha=32)
    model = peft.get_peft_model(hf.AutoModelForImageTextToText.from_pretrained(tiny_vlm("llava")), lora)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(shutil.copytree(tiny_vlm("llava"), tmp_path / "merged"))

    def predict_answers(directory, name):
        return read_answers(
            predict(
                directory, data, tmp_path / name, config="standard", prompt="{question}", max_new_tokens=3, fp32=True
            )
        )

    adapted = predict_answers(tmp_path / "adapter", "a.json")
    assert adapted == predict_answers(tmp_path / "merged", "b.json") != predict_answers(tiny_vlm("llava"), "c.json")

    weights = load_file(tmp_path / "adapter" / ADAPTER)
    save_file(dict(list(weights.items())[1:]), tmp_path / "adapter" / ADAPTER)
    with pytest.raises(ZsvqaError, match="missing adapter keys"):
        predict_answers(tmp_path / "adapter", "d.json")
    (tmp_path / "adapter" / ADAPTER).rename(tmp_path / "adapter/adapter_model.bin")
    with pytest.raises(ZsvqaError, match=f"has no {ADAPTER}"):
        predict_answers(tmp_path / "adapter", "d.json")


def test_a_stopped_run_resumes_exactly(tiny_vlm, data, tmp_path, monkeypatch):
    uninterrupted, loss, steps = (
        train(data, "standard", tiny_vlm("qwen2_vl"), tmp_path / "a", **ONE_EPOCH_JOB),
        VlmRecipe.compute_loss,
        [],
    )

    def interrupt_fourth_step(*args):
        steps.append(args)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return loss(*args)

    monkeypatch.setattr(VlmRecipe, "compute_loss", interrupt_fourth_step)
    with pytest.raises(KeyboardInterrupt):
        train(data, "standard", tiny_vlm("qwen2_vl"), tmp_path / "b", checkpoint_seconds=0, **ONE_EPOCH_JOB)
    resumed = train(data, "standard", tiny_vlm("qwen2_vl"), tmp_path / "b", **ONE_EPOCH_JOB)
    assert steps[3][2] == steps[4][2]
    for name in ADAPTER, "adapter_config.json", "predictions.json":
        assert resumed.get_file(name).read_bytes() == uninterrupted.get_file(name).read_bytes()


def test_stored_run_keeps_its_group_size_and_pools_with_new_seeds(tiny_vlm, data, tmp_path, monkeypatch):
    def train_seed(seed, **options):
        return train(data, "standard", tiny_vlm("llava"), tmp_path / str(seed), seed=seed, **ONE_EPOCH_JOB | options)

    with monkeypatch.context() as patch:
        patch.setattr("zsvqa_hf.models.vlm.MAX_QUESTIONS_PER_IMAGE", 4)
        train_seed(0)
    continued, new = train_seed(0, epochs=2).record, train_seed(1, epochs=2).record
    assert [record.spec.options["questions_per_image"] for record in (continued, new)] == [4, 8]
    assert continued.spec.model_settings == new.spec.model_settings


def test_blind_baseline_loses_the_answers_that_need_the_image(run, data, tmp_path):
    blind = predict(run.root, data, tmp_path / "blind.json", no_images=True)
    assert read_metadata(blind).model.endswith("(no images)")
    assert len(set(read_answers(blind)) & set(COLORS)) <= 1
    assert set(read_answers(run.get_predictions_path())) >= set(COLORS)


def test_memory_options_and_uncached_features_give_same_adapter(tiny_vlm, data, tmp_path, monkeypatch):
    def train_adapter(name, **options):
        return load_file(
            train(
                data, "standard", tiny_vlm("smolvlm"), tmp_path / name, fp32=True, **ONE_EPOCH_JOB, **options
            ).get_file(ADAPTER)
        )

    default, low_memory = (
        train_adapter("usual"),
        train_adapter("low_memory", gradient_accumulation=3, gradient_checkpointing=True),
    )
    monkeypatch.setattr(VisionTower, "is_separable", lambda *args: False)
    for other in low_memory, train_adapter("uncached"):
        torch.testing.assert_close(other, default, atol=5e-4, rtol=0)


def test_two_processes_match_single_process_loss(tiny_vlm, data, tmp_path):
    single_process = train(data, "standard", tiny_vlm("llava"), tmp_path / "alone", **ONE_EPOCH_JOB)
    flags = [part for name, value in ONE_EPOCH_JOB.items() for part in (f"--{name.replace('_', '-')}", value)]
    command = "train", "--data", data.root, "--config", "standard", "--model", tiny_vlm("llava"), *flags
    wait_for_process(start_process(tmp_path, "-m", "zsvqa_hf", *command, "--output", tmp_path / "two", processes=2))
    assert Run.open(tmp_path / "two").record.curve[0].loss == pytest.approx(
        single_process.record.curve[0].loss, rel=0.02
    )


def test_second_run_opens_no_image(tiny_vlm, data, tmp_path, monkeypatch):
    if not hasattr(hf.GenerationMixin, "_supports_mm_encoder_outputs"):
        pytest.skip("this transformers takes only pixels")
    train(data, "standard", tiny_vlm("qwen3_vl"), tmp_path / "first", **ONE_EPOCH_JOB)
    monkeypatch.delattr(Image, "open")
    train(
        data,
        "standard",
        tiny_vlm("qwen3_vl"),
        tmp_path / "second",
        **ONE_EPOCH_JOB | {"prompt": "Question: {question}"},
    )


def test_invalid_input_raises_one_error(tiny_vlm, data, tmp_path, monkeypatch):
    for architecture, options, message in [
        ("llava", {"lora_rank": 0}, "`lora_rank=` is 0"),
        ("llava", {"prompt": "Answer."}, "has no {question}"),
        ("llava", {"processor_options": {"tiles": 2}}, "has no option tiles"),
        ("blip_vqa", {}, "not be fine-tuned"),
        ("pix2struct", {}, "not be fine-tuned"),
    ]:
        with pytest.raises(ZsvqaError, match=message):
            train(data, "standard", tiny_vlm(architecture), tmp_path / "run", **options)
    monkeypatch.setattr(VlmRecipe, "compute_loss", lambda *args: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(ZsvqaError, match=r"ran out of memory.*gradient_accumulation"):
        train(data, "standard", tiny_vlm("llava"), tmp_path / "run")
