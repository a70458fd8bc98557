from functools import cache

import datasets
import pytest

from zsvqa_hf.dataset import preparation
from zsvqa_hf.text.spacy_model import DEFAULT_MODEL, load_model

load_default_model = cache(load_model)


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")


@pytest.fixture(autouse=True)
def shared_spacy_model(monkeypatch):
    """Load the default spaCy model once, instead of in every `prepare` call."""
    monkeypatch.setattr(
        preparation, "load_model", lambda name: load_default_model() if name == DEFAULT_MODEL else load_model(name)
    )
