"""Reusing, rejecting and overwriting the stored run of a user's class."""

import json
import logging
import shutil
import threading
import time

import pytest
from support import ROOT
from support.tiny_encoders import save_encoder
from torch import nn

import zsvqa_hf
from zsvqa_hf import ModelSpec, ZsvqaError
from zsvqa_hf.models import find_recipe, resolve_run_spec
from zsvqa_hf.runs import Run
from zsvqa_hf.specs.training import TrainSpec
from zsvqa_hf.training.train import execute_run

pytestmark = pytest.mark.slow

RELEASE = ROOT / "tests/release/format_2"
DATA = RELEASE / "experiment/data"


def create_class(setting, read_setting=lambda value: None):
    class Mine(nn.Module):
        image_encoder, epochs = None, 1

        def __init__(self, vocabulary, image_size):
            super().__init__()
            read_setting(setting)
            self.words = nn.EmbeddingBag(len(vocabulary.words) + 2, len(vocabulary.answers))

        def forward(self, words, images):
            return self.words(words)

    return Mine


@pytest.fixture
def train(tmp_path):
    """A function that trains into one directory, and returns whether it wrote new weights."""

    def get_weights_time():
        path = tmp_path / "run/model.safetensors"
        return path.exists() and path.stat().st_mtime_ns

    def train(model, **options):
        previous_time = get_weights_time()
        zsvqa_hf.train(DATA, "zero_shot", model, tmp_path / "run", **options)
        return get_weights_time() != previous_time

    return train


def test_other_closure_value_is_rejected_by_train_and_predict(train, tmp_path):
    assert train(create_class(1))
    assert not train(create_class(1))
    with pytest.raises(ZsvqaError, match=r"code has changed.*`overwrite=True`.*another directory"):
        train(create_class(2))
    with pytest.raises(ZsvqaError, match="other code"):
        zsvqa_hf.predict(tmp_path / "run", DATA, tmp_path / "predictions.json", code=create_class(2))


def test_factory_variants_are_separate_models_of_an_experiment(tmp_path):
    models = [create_class(size) for size in (1, 2, 3)]
    runs = zsvqa_hf.run(DATA, tmp_path, models=models, configs="standard")["runs"]
    assert len({run.root for run in runs}) == len({run.record.model_fingerprint for run in runs}) == 3


def test_state_that_the_class_changes_is_not_a_code_change(train, tmp_path):
    calls = []
    model = create_class(calls, lambda value: value.append("built"))
    assert train(model)
    for name in "first.json", "second.json":
        zsvqa_hf.predict(tmp_path / "run", DATA, tmp_path / name, code=model)
    assert not train(model)
    assert len(calls) == 3
    calls.append("changed by the user")
    with pytest.raises(ZsvqaError, match="code has changed"):
        train(model)


def test_class_with_unhashable_value_is_reused_only_within_its_experiment(train, tmp_path):
    model, planned_at = create_class(threading.Lock()), time.time() - 1
    assert train(model)
    with pytest.raises(ZsvqaError, match=r"cannot be compared because it uses .*setting \(a lock\).*`overwrite=True`"):
        train(model)
    spec = TrainSpec(DATA, "zero_shot", model, tmp_path / "run")
    assert execute_run(spec, log_level=logging.DEBUG, planned_at=planned_at) == Run.open(tmp_path / "run")
    assert train(model, overwrite=True)
    specs = [resolve_run_spec(ModelSpec(item), "standard", 0, 1) for item in (model, create_class(threading.Lock()))]
    assert specs[0].fingerprint != specs[1].fingerprint


def test_changed_input_file_is_rejected(train, tmp_path):
    (path := tmp_path / "settings.json").write_text("1")
    model = create_class(path, lambda value: value.read_text())
    assert train(model)
    assert not train(model)
    path.write_text("22")
    with pytest.raises(ZsvqaError, match="reads a file that has changed"):
        train(model)


def test_text_encoder_is_recorded_and_verified(train, tmp_path):
    encoder = save_encoder(tmp_path / "bert", "bert")

    class Mine(nn.Module):
        image_encoder, epochs = None, 1

        def __init__(self, vocabulary, image_size):
            super().__init__()
            self.answers = nn.Linear(32, len(vocabulary.answers))

        @staticmethod
        def read_questions(questions, vocabulary):
            return zsvqa_hf.text_features(questions, text_encoder=encoder)

        def forward(self, questions, images):
            return self.answers(questions)

    assert train(Mine)
    assert list(Run.open(tmp_path / "run").record.frozen_models) == ["text_encoder"]
    assert not train(Mine)
    zsvqa_hf.predict(tmp_path / "run", DATA, tmp_path / "first.json", code=Mine)
    save_encoder(tmp_path / "bert", "bert", seed=1)
    with pytest.raises(ZsvqaError, match="other weights of its text encoder"):
        train(Mine)
    with pytest.raises(ZsvqaError, match="not the text encoder"):
        zsvqa_hf.predict(tmp_path / "run", DATA, tmp_path / "second.json", code=Mine)


def test_overwrite_replaces_only_an_unusable_run_and_keeps_foreign_files(train, tmp_path):
    assert train("bow", epochs=2)
    assert not train("bow", epochs=2, overwrite=True)
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(ZeroDivisionError):
        train(create_class(0, lambda value: 1 / value), overwrite=True)
    assert Run.open(tmp_path / "run").model == "bow"

    assert train(create_class(1), overwrite=True)
    expected = zsvqa_hf.train(DATA, "zero_shot", create_class(1), tmp_path / "fresh")
    assert Run.open(tmp_path / "run").record == expected.record
    assert (tmp_path / "run/notes.txt").read_text() == "mine"

    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/metrics.json").write_text("{}")
    with pytest.raises(ZsvqaError, match="not a zsvqa run directory"):
        zsvqa_hf.train(DATA, "zero_shot", "bow", tmp_path / "foreign", overwrite=True)


def test_released_run_has_the_fingerprint_of_its_unchanged_class(tmp_path):
    model, stored = f"{RELEASE}/custom_model.py:BagClassifier", Run.open(RELEASE / "custom_run").record
    assert resolve_run_spec(ModelSpec(model, epochs=2), "zero_shot", 0, 74).fingerprint == stored.spec.fingerprint
    new_seed = zsvqa_hf.train(DATA, "zero_shot", model, tmp_path, epochs=2, seed=1)
    assert new_seed.record.model_fingerprint == stored.model_fingerprint


def test_released_run_resumes_with_warning_if_its_digest_is_partial(train, tmp_path, caplog):
    """The class imports its size, which the digest of release 0.2.0 does not cover."""
    source = (RELEASE / "custom_model.py").read_text()
    (tmp_path / "mine.py").write_text(
        source.replace("EMBEDDING_SIZE = 8", "from os import EX_OK; EMBEDDING_SIZE = 8 + EX_OK")
    )
    model = f"{tmp_path}/mine.py:BagClassifier"
    shutil.copytree(RELEASE / "custom_run", tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["settings"]["options"]["code"] = find_recipe(model)[0].code.source_digest
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    zsvqa_hf.predict(tmp_path / "run", DATA, tmp_path / "predictions.json", code=model)
    assert train(model, epochs=3)
    assert "records only the code in the file of BagClassifier" in caplog.text
