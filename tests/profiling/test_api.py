import json
import re
import sys

import pytest
from support import run_cli_process

from zsvqa_hf import profile
from zsvqa_hf.specs.profiling import ProfileSpec

TREES = "(NP (D a) (N dog))\n(NP (D a) (N cat))\n"


@pytest.mark.slow
def test_json_output_equals_function_result(write_file):
    path = write_file("questions.txt", "What is it?\nIs it red?\n")
    process = run_cli_process("profile", path, "--json", "--chunk-size", 8, "--measures", "words,grammar")
    (result,) = json.loads(process.stdout)
    expected = {"name": "questions", "texts": 2, "tokens": 8, "types": 5, "mean_length": 4, "sttr": 62.5}
    assert result.items() >= expected.items()
    assert [result] == profile(path, chunk_size=8, measures=["words", "grammar"])
    assert "Left out: grammar" in process.stderr


@pytest.mark.slow
def test_table_has_one_column_per_corpus_and_lists_skipped_measures(zsvqa, write_file):
    result = zsvqa("profile", write_file("pets.trees", TREES), write_file("plain.txt", "A red bus."), "--decay", 1)
    assert result.code == 0
    assert re.search(r"pets +plain\n─+\nTexts +2 +1\n", result.out)
    assert re.search(r"Similarity, words +0.5000 ± 0.0000 +–\n", result.out)
    text = " ".join(result.out.split())
    assert "Left out: syntax (for plain). It needs a CoreNLP server. Start one with `zsvqa serve corenlp`" in text
    assert "Left out: grammar. It needs a LanguageTool server." in text


@pytest.mark.slow
def test_page_escapes_corpus_names(zsvqa, write_file, tmp_path):
    files = [write_file("<img src=x>$a$.trees", TREES), write_file("_other.trees", TREES + "(S (V go))")]
    page = tmp_path / "page.html"
    for _ in range(2):  # a page that we wrote may be overwritten
        assert zsvqa("profile", *files, "--measures", "words,syntax", "--output", page).code == 0
    html = page.read_text()
    chart = html[html.index("<svg") : html.index("</svg>")]
    assert "<img" not in html
    assert "&lt;img src=x&gt;$a$" in chart
    assert "_other" in chart
    assert "Differences in tree similarity" in html


def test_output_does_not_overwrite_unrelated_file(zsvqa, write_file):
    path = write_file("questions.txt", "What is it?")
    assert "did not write it" in zsvqa("profile", path, "--output", path).err
    assert path.read_text() == "What is it?"


def test_words_runs_without_optional_packages(write_file, monkeypatch):
    for package in ("nltk", "numba"):
        monkeypatch.setitem(sys.modules, package, None)
    (result,) = profile(write_file("pets.trees", TREES))
    assert result["tokens"] == 4
    assert all(".[profile]" in result["left_out"][measure] for measure in ("depth", "syntax"))


def test_settings_record_measure_parameters():
    (result,) = profile(["What is it?"], measures=iter(["words"]), seed=3, decay=1)
    assert result["tokens"] == 4
    assert result["settings"] == {
        "seed": 3,
        "chunk_size": 100_000,
        "tree_sample": 10_000,
        "decay": 1,
        "grammar_sample": None,
        "image_sample": 500,
        "detector": "facebook/detr-resnet-50",
        "min_score": 0.5,
        "spacy_model": "en_core_web_sm",
    }


def test_keywords_and_defaults_match_spec():
    assert profile.__kwdefaults__ == {field.name: field.default for field in ProfileSpec.iter_fields()}
