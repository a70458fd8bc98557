"""A user's own `torch.nn.Module`, trained by `train` or by the user's loop."""

import json
import math
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT
from torch import nn

import zsvqa_hf
from zsvqa_hf import ZsvqaError
from zsvqa_hf.models import open_recipe, resolve_run_spec
from zsvqa_hf.models.classifier import Batch
from zsvqa_hf.runs import Run, Vocabulary
from zsvqa_hf.specs.training import ModelSpec

pytestmark = pytest.mark.slow

MINIMAL = """
from torch import nn

SIZE = 8

class Mine(nn.Module):
    image_encoder = None
    learning_rate = 0.05

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.words = nn.EmbeddingBag(len(vocabulary.words) + 2, SIZE, padding_idx=0)
        self.answers = nn.Linear(SIZE, len(vocabulary.answers))

    def forward(self, words, images):
        return self.answers(self.words(words))
"""


class Tied(nn.Module):
    """It shares a weight between two layers, and brings its own loss and optimizer."""

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.first, self.second = nn.Linear(image_size, image_size), nn.Linear(image_size, image_size)
        self.second.weight = self.first.weight
        self.answers = nn.Linear(image_size, len(vocabulary.answers))

    def forward(self, words, images):
        return self.answers(self.second(self.first(nn.functional.dropout(images, 0.1, self.training))))

    def loss(self, logits, answers):
        return 100 + nn.functional.cross_entropy(logits, answers)

    def optimizer(self, learning_rate):
        return torch.optim.SGD(self.parameters(), learning_rate, momentum=0.5)


class Recurrent(nn.Module):
    image_encoder = None

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.words, self.lstm = nn.Embedding(len(vocabulary.words) + 2, 8), nn.LSTM(8, 8, batch_first=True)
        self.answers = nn.Linear(8, len(vocabulary.answers))

    def forward(self, words, images):
        return self.answers(self.lstm(self.words(words))[0][:, -1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_custom_lstm_trains_under_cpu_autocast(dtype):
    recipe = open_recipe(ModelSpec(Recurrent), "standard", seed=0, row_count=2)
    recipe.vocabulary = Vocabulary(words=["a", "b"], answers=["yes", "no"])
    network, batch = recipe.build(None), Batch((torch.tensor([[2, 3], [0, 3]]), None), torch.tensor([0, 1]))
    with torch.autocast("cpu", dtype):
        loss = recipe.compute_loss(network, batch)
    loss.backward()
    assert loss.item() == pytest.approx(recipe.compute_loss(network, batch).item(), rel=0.02)
    assert network.lstm.weight_ih_l0.grad.any()
    assert torch.backends.mkldnn.enabled


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(MINIMAL)
    return tmp_path / "mine.py"


def test_only_the_network_is_required(zsvqa, data, code, tmp_path):
    arguments = "--data", data.root, "--config", "standard", "--output", tmp_path / "run"
    assert "Mine on standard" in zsvqa("train", "--model", f"{code}:Mine", "--epochs", 3, *arguments).out
    assert json.loads((tmp_path / "run/metrics.json").read_text())["accuracy"] > 25
    assert str(tmp_path) not in (tmp_path / "run/run.json").read_text()


def test_module_in_working_directory_is_imported(data, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    code.rename("my_own_module.py")
    assert zsvqa_hf.train(data, "standard", "my_own_module:Mine", "run", epochs=1).model == "Mine"


def test_a_class_resumes_exactly_with_its_own_loss_and_optimizer(data, tiny_encoder, tmp_path):
    for name, epochs in ("uninterrupted", 2), ("resumed", 1), ("resumed", 2):
        run = zsvqa_hf.train(data, "zero_shot", Tied, tmp_path / name, epochs=epochs, image_encoder=tiny_encoder)
    assert 100 < run.record.curve[1].loss < run.record.curve[0].loss
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("uninterrupted", "resumed")}) == 1
    zsvqa_hf.predict(run.root, data, tmp_path / "again.json", code=Tied)
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(run.get_predictions_path().read_text())


def test_a_run_executes_no_code_unless_the_user_names_it(zsvqa, data, code, tmp_path):
    code.write_text(f"{MINIMAL}\nopen({str(tmp_path / 'ran')!r}, 'w').close()")
    run = zsvqa_hf.train(data, "zero_shot", f"{code}:Mine", tmp_path / "run", epochs=1)
    (tmp_path / "ran").unlink()
    image = next(iter(data.image_paths().values()))
    assert zsvqa("score", "--data", data.root, "--pred_ann", run.root).code == 0
    assert "--code FILE.py:Class" in zsvqa("ask", run.root, image, "What color is it?").err
    assert "--code" in zsvqa("predict", run.root, "--data", data.root, "--output", tmp_path / "p.json").err
    assert not (tmp_path / "ran").exists()
    assert zsvqa("ask", run.root, image, "What color is it?", "--code", f"{code}:Mine").code == 0


def test_code_digest_ignores_comments_and_unused_classes(data, code, tmp_path):
    first = zsvqa_hf.train(data, "zero_shot", f"{code}:Mine", tmp_path / "run", epochs=1)
    code.write_text(f"# A comment.\n{MINIMAL}\nclass Other(Mine): ...")
    assert zsvqa_hf.train(data, "zero_shot", f"{code}:Mine", tmp_path / "run", epochs=1).record == first.record
    code.write_text(MINIMAL.replace("SIZE = 8", "SIZE = 9"))
    with pytest.raises(ZsvqaError, match="whose code has changed"):
        zsvqa_hf.train(data, "zero_shot", f"{code}:Mine", tmp_path / "run", epochs=1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("", ("", ""), "names no class"),
        (":Yours", ("", ""), "has no attribute 'Yours'"),
        (":SIZE", ("", ""), "not a subclass of torch.nn.Module"),
        (":Mine", ("SIZE = 8", "SIZE = "), "invalid syntax"),
        (":Mine", ("vocabulary, image_size)", "vocabulary)"), r"built as Mine\(vocabulary, image_size\)"),
        (":Mine", ("len(vocabulary.answers)", "3"), r"logits of shape \(\d+, 3\)"),
    ],
)
def test_invalid_class_raises_one_error(data, code, tmp_path, name, change, message):
    code.write_text(MINIMAL.replace(*change))
    with pytest.raises(ZsvqaError, match=message):
        zsvqa_hf.train(data, "zero_shot", f"{code}{name}", tmp_path / "run")


@pytest.mark.downloads
def test_copied_example_trains_and_distinguishes_unseen_words(data, tiny_encoder, tmp_path):
    assert len((ROOT / "examples/fusion.py").read_text().splitlines()) <= 60
    fusion = f"{shutil.copy(ROOT / 'examples/fusion.py', tmp_path)}:Fusion"
    run = zsvqa_hf.train(data, "zero_shot", fusion, tmp_path / "run", epochs=4, image_encoder=tiny_encoder)
    assert run.metrics()["accuracy"] > 25
    image = next(iter(data.image_paths().values()))
    first, second = (zsvqa_hf.ask(run.root, image, f"{word}?", code=fusion) for word in ("Quantity", "Pigmentation"))
    assert first.unseen_words and second.unseen_words and first.answers != second.answers


@pytest.mark.downloads
def test_answer_embeddings_example_scores_above_zero_on_unseen_answers(unseen_answer_data, tiny_encoder, tmp_path):
    data = unseen_answer_data
    model, options = f"{ROOT}/examples/answer_embeddings.py:AnswerEmbeddings", {"unseen_bias": 40, "hidden_size": 64}
    run = zsvqa_hf.train(
        data, "zero_shot", model, tmp_path, answers="all", epochs=4, image_encoder=tiny_encoder, model_options=options
    )
    references, trained = data.read("zero_shot", "test")["answer"].to_pylist(), run.read_vocabulary().answers
    pairs = zip(run.read_predictions(), references, strict=True)
    assert any(prediction.answer == reference for prediction, reference in pairs if reference not in trained)
    assert list(run.record.frozen_models) == ["text_encoder"]


@pytest.mark.downloads
def test_the_documented_loop_runs(data, tmp_path, capsys):
    loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/own-model.md").read_text(), re.DOTALL)[-1]
    exec(loop.replace("PREPARED", str(data.root)), {})
    assert float(capsys.readouterr().out.split()[-1]) > 25


def test_image_features_follow_row_order(data, tiny_encoder):
    by_row, by_image = (
        zsvqa_hf.image_features(data, "zero_shot", "test", image_encoder=tiny_encoder, per_image=choice)
        for choice in (False, True)
    )
    ids = data.read("zero_shot", "test")["image_id"].to_pylist()
    assert torch.equal(by_row, by_image[[sorted(set(ids)).index(image_id) for image_id in ids]])
    assert by_row.dtype == torch.float32 and len(by_row.unique(dim=0)) == len(set(ids))


class Configurable(nn.Module):
    image_encoder, epochs = None, 1

    def __init__(self, vocabulary, image_size, size, paths=(), **unused):
        super().__init__()
        self.words = nn.EmbeddingBag(len(vocabulary.words) + 2, size)
        self.answers = nn.Linear(size, len(vocabulary.candidates))
        self.register_buffer("path_lengths", torch.zeros(len("".join(paths))))

    def forward(self, words, images):
        return self.answers(self.words(words))


def test_model_options_reach_the_constructor_in_train_predict_and_ask(zsvqa, data, tmp_path):
    model, run = f"{__file__}:Configurable", tmp_path / "run"
    command = "train", "--data", data.root, "--config", "zero_shot", "--model", model, "--output", run
    assert zsvqa(*command, "--model-option", "size=3", "--model-option", 'paths=["/a/x.txt"]').code == 0
    assert load_file(run / "model.safetensors")["words.weight"].shape[1] == 3
    assert Run.open(run).label == "Configurable, paths=['/a/x.txt'], size=3"
    predictions = zsvqa_hf.predict(run, data, tmp_path / "again.json", code=model)
    assert json.loads(predictions.read_text()) == json.loads((run / "predictions.json").read_text())
    assert zsvqa_hf.ask(run, next(iter(data.image_paths().values())), "What color is it?", code=model).answers
    assert "contains a run with --model-option" in zsvqa(*command, "--model-option", "size=4").err


def test_model_options_are_part_of_the_fingerprint():
    variants = [{"size": 1}, {"size": True}, *({"size": 1, "path": f"/{parent}/x.txt"} for parent in "ab")]
    specs = [resolve_run_spec(ModelSpec(Configurable, options=options), "standard", 0, 1) for options in variants]
    assert len({spec.strip_paths().fingerprint for spec in specs}) == len(variants)
    assert [spec.list_differences(specs[0]) for spec in specs] == [[], *[["model_options"]] * 3]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Configurable, {}, "missing a required argument: 'size'"),
        (Configurable, {"size": 1, "vocabulary": 2}, "multiple values for argument 'vocabulary'"),
        (Configurable, {"size": nn.ReLU()}, "which a run cannot store"),
        (Configurable, {"size": float("nan")}, "which a run cannot store"),
        (Recurrent, {"szie": 1}, "unexpected keyword argument 'szie'. Its options: none"),
        ("bow", {"size": 1}, "does not apply to bow"),
    ],
)
def test_invalid_model_options_are_rejected_before_any_output(data, tmp_path, model, options, message):
    with pytest.raises(ZsvqaError, match=message):
        zsvqa_hf.train(data, "zero_shot", model, tmp_path / "run", model_options=options)
    assert not (tmp_path / "run").exists()


def test_answers_option_adds_candidates_and_all_is_named_in_results(data, tmp_path):
    (tmp_path / "answers.txt").write_text("okapi\nYes\n")
    listed, complete = (
        zsvqa_hf.train(data, "zero_shot", Configurable, tmp_path / name, answers=answers, model_options={"size": 2})
        for name, answers in (("listed", tmp_path / "answers.txt"), ("complete", "all"))
    )
    assert listed.read_vocabulary().extra_answers == ["okapi"]
    expected = set(data.read("standard", "train+validation")["answer"].to_pylist())
    assert set(complete.read_vocabulary().candidates) == expected > set(complete.read_vocabulary().answers)
    for run in listed, complete:
        assert run.metrics() == zsvqa_hf.score(run.root, data=data)
        assert ("answer_candidates" in [warning["code"] for warning in run.metrics()["warnings"]]) == (run is complete)


class WithHooks(nn.Module):
    image_encoder, learning_rate, batch_size = None, 1.0, 64

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.logits, self.drift = nn.Parameter(torch.zeros(len(vocabulary.answers))), nn.Parameter(torch.zeros(()))

    def forward(self, words, images):
        return self.logits.expand(len(words), -1)

    def compute_batch_loss(self, batch):
        logits = self(batch.questions, batch.images)
        assert batch.targets.argmax(1).equal(batch.answers)
        return {"bce": nn.functional.binary_cross_entropy_with_logits(logits, batch.targets), "drift": -self.drift}

    def optimizer(self, learning_rate):
        return torch.optim.SGD(self.parameters(), learning_rate)

    def get_learning_rate_factor(self, step, steps_per_epoch, epochs):
        return 1 - step / (steps_per_epoch * epochs)


def test_schedule_and_named_loss_terms_reach_optimizer_record_and_tracker(data, tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr("accelerate.Accelerator.log", lambda self, values, step: logged.append(values))
    run = zsvqa_hf.train(data, "paired_seen", WithHooks, tmp_path, epochs=2, gradient_accumulation=2, fp32=True)
    step_count = 2 * math.ceil(data.get_config("paired_seen").rows["train"] / 64)
    assert load_file(tmp_path / "model.safetensors")["drift"].item() == pytest.approx((step_count + 1) / 2)
    for epoch, values in zip(run.record.curve, logged, strict=True):
        assert epoch.loss_terms == {"bce": values["loss/bce"], "drift": values["loss/drift"]}
        assert epoch.loss == pytest.approx(sum(epoch.loss_terms.values()), rel=1e-5)
    with pytest.raises(ZsvqaError, match=r"`epochs=2` \(now 3\)"):  # the schedule of the first epochs would differ
        zsvqa_hf.train(data, "paired_seen", WithHooks, tmp_path, epochs=3)


@pytest.mark.parametrize(
    ("reference_type", "expected"),
    [("votes", [[1, 0.6, 0.3], [0, 1, 0], [0, 0, 0]]), ("alternatives", [[1, 1, 1], [0, 1, 0], [0, 0, 0]])],
)
def test_soft_targets_are_the_score_of_each_answer(reference_type, expected):
    recipe = open_recipe(ModelSpec(WithHooks), "standard", seed=0, row_count=2)
    recipe.vocabulary, recipe.reference_type = Vocabulary(words=[], answers=["a", "b", "c"]), reference_type
    references = [list("aaaaaabbcz"), ["b", "z"], ["z"]]
    rows = pa.table({"question_words": [["what"]] * 3, "answer": ["a", "b", "z"], "answers": references})
    examples = recipe.make_examples(rows, None, np.zeros(3), torch.device("cpu"))
    batch = recipe.add_training_targets(examples, rows).get_batch(torch.arange(3), 1)
    torch.testing.assert_close(batch.targets, torch.tensor(expected).float())
    assert batch.answers.tolist() == [0, 1, -100]
