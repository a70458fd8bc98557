"""Paths that start with `~`. No shell has expanded them in a notebook, in quotes, or when the slash is missing."""

import json

import pytest
from PIL import Image

import zsvqa_hf
from zsvqa_hf.text.spacy_model import load_model


@pytest.mark.slow
def test_every_function_expands_tilde(demo_source, tmp_path, monkeypatch):
    user_directory, working_directory = tmp_path / "home", tmp_path / "elsewhere"
    for directory in user_directory, working_directory:
        directory.mkdir()
    (user_directory / "source").symlink_to(demo_source)
    load_model().to_disk(user_directory / "tagger")
    Image.new("RGB", (40, 40)).save(user_directory / "image.png")
    monkeypatch.setenv("HOME", str(user_directory))
    monkeypatch.chdir(working_directory)

    zsvqa_hf.prepare("~/source", "~/data", spacy_model="~/tagger")
    zsvqa_hf.prepare("~/source", "~/data", spacy_model="~/tagger", keep_split=True)
    types = set(zsvqa_hf.Prepared.open("~/data").read("standard", "train")["question_type"].to_pylist())
    (user_directory / "thresholds.json").write_text(json.dumps(dict.fromkeys(types, 5)))
    zsvqa_hf.prepare("~/source", "~/other", thresholds="~/thresholds.json")
    assert zsvqa_hf.audit("~/data")["holds"]
    zsvqa_hf.export("~/data", "~/export")
    run = zsvqa_hf.train("~/data", "zero_shot", "bow", "~/run", epochs=1)
    zsvqa_hf.predict("~/run", "~/data", "~/answers.json")
    for answers in "~/run", "~/answers.json":
        assert zsvqa_hf.score(pred_ann=answers, data="~/data")["per_type"] == run.metrics()["per_type"]
    assert zsvqa_hf.ask("~/run", "~/image.png", "What is it?") == zsvqa_hf.ask(
        run.root, user_directory / "image.png", "What is it?"
    )
    zsvqa_hf.write_report("~/data", "~/run", "~/report.html", tables="~/tables")
    zsvqa_hf.profile("~/data", measures="words", output="~/profile.html")

    assert {"other", "export", "report.html", "tables", "profile.html"} <= {
        path.name for path in user_directory.iterdir()
    }
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "prepare ~typo/x.csv out",
        "run ~typo/x.csv out --models bow",
        "audit ~typo/x",
        "export ~typo/x out",
        "profile ~typo/x.csv",
        "train --data ~typo/x --config zero_shot --model bow --output out",
        "predict run --data ~typo/x --output out.json",
        "score --data DATA --pred_ann ~typo/x.json",
        "report DATA ~typo/x",
    ],
)
def test_tilde_without_slash_raises_error_with_path(zsvqa, prepared, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = zsvqa(*(prepared if word == "DATA" else word for word in command.split()))
    assert result.code == 1
    assert "Error: ~typo/x" in result.err
