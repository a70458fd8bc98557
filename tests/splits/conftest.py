from functools import cache

import pytest

from zsvqa_hf.dataset import preparation

load_cached_model = cache(preparation.load_model)


@pytest.fixture(autouse=True)
def shared_spacy_model(monkeypatch):
    monkeypatch.setattr(preparation, "load_model", load_cached_model)
