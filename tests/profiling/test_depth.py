import pytest

from zsvqa_hf import profile
from zsvqa_hf.profiling.depth import load_wordnet
from zsvqa_hf.profiling.results import MeasureUnavailableError
from zsvqa_hf.text.spacy_model import load_model

pytestmark = pytest.mark.slow  # loads WordNet and the spaCy model


@pytest.fixture
def wordnet():
    try:
        load_wordnet()
    except MeasureUnavailableError as reason:
        pytest.skip(str(reason))


def test_depth_counts_each_noun_once(wordnet):
    """dog has paths of 9 and 14 synsets, and pony one of 16. WordNet lacks the stem `poni`, and has a noun `a`."""
    (result,) = profile(["A dog sees the pony.", "The dog is running.", "The Dog sleeps."], measures="depth")
    assert result["depth"] == {"mean": (11.5 + 16) / 2, "nouns": 2, "stemmed_mean": 11.5, "stems": 1}


def test_spacy_model_accepts_path(wordnet, tmp_path):
    load_model().to_disk(tmp_path)
    (result,) = profile(["A dog sees the pony."], measures="depth", spacy_model=tmp_path)
    assert result["depth"]["nouns"] == 2


def test_noun_tag_in_later_text_counts(wordnet):
    assert "nouns" in profile(["They walk slowly."], measures="depth")[0]["left_out"]["depth"]
    assert profile(["They walk slowly.", "It was a long walk."], measures="depth")[0]["depth"]["nouns"] == 1


def test_other_measures_run_without_wordnet(monkeypatch, tmp_path):
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path))
    (result,) = profile(["A dog."], measures="words,depth")
    assert (result["tokens"], result["depth"]) == (3, None)
    assert "apt install wordnet-base" in result["left_out"]["depth"]
