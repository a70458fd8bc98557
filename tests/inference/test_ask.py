import json
import shutil
from dataclasses import asdict

import pytest
from PIL import Image

import zsvqa_hf

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def image_path(data):
    return next(iter(data.image_paths().values()))


@pytest.mark.parametrize("model", ["bow", "open_vocab"])
def test_copied_run_reproduces_recorded_predictions(runs, data, model, tmp_path, monkeypatch):
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "empty"))
    copy, paths = shutil.copytree(runs[model].root, tmp_path / "copy"), data.image_paths()
    rows = data.read("zero_shot", "test").slice(0, 10).to_pylist()
    for row, recorded in zip(rows, runs[model].read_predictions(), strict=False):
        result = zsvqa_hf.ask(copy, paths[row["image_id"]], row["question"])
        assert result.words == row["question_words"]
        # In half precision, a single question may round differently than in a batch.
        near_best = [answer for answer in result.answers if answer.probability > 0.9 * result.answers[0].probability]
        assert recorded.answer in [answer.answer for answer in near_best]


def test_ask_sorts_probabilities_and_flags_unseen_words(runs, data, image_path):
    result = zsvqa_hf.ask(runs["open_vocab"].root, image_path, "What COLOR is the Okapi, the okapi?", top=10**6)
    probabilities = [answer.probability for answer in result.answers]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1, abs=1e-4)
    assert result.unseen_words == ["okapi"]
    training_answers = set(data.read("zero_shot", "train")["answer"].to_pylist())
    assert {answer.answer for answer in result.answers if not answer.unseen} == training_answers
    assert "quasar" in {answer.answer for answer in result.answers if answer.unseen}


def test_pil_image_and_file_give_equal_results(runs, image_path, tmp_path):
    def ask(image):
        return zsvqa_hf.ask(runs["open_vocab"].root, image, "What color is it?")

    with Image.open(image_path) as image:
        image.save(tmp_path / "same.png")
        assert ask(image.convert("RGBA")) == ask(tmp_path / "same.png") != ask(Image.new("L", (9, 9)))


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "alpha.png"), ("I;16", "16_bit.png"), ("RGB", "rotated.jpg")])
def test_pil_image_matches_file_with_alpha_16_bits_or_exif_rotation(runs, image_path, mode, name, tmp_path):
    with Image.open(image_path) as image:
        saved, exif = image.resize((600, 400)).convert("L" if mode == "I;16" else mode).convert(mode), Image.Exif()
    if mode == "RGBA":
        saved.putalpha(100)
    exif[274] = 6
    saved.save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as image:
        results = [zsvqa_hf.ask(runs["open_vocab"].root, source, "What color?") for source in (image, tmp_path / name)]
    assert results[0] == results[1]


def test_cli_prints_same_result_as_function(zsvqa, runs, image_path):
    question = "What color is the okapi\x1b[2J?"
    result = zsvqa_hf.ask(runs["bow"].root, image_path, question, top=2)
    command = "ask", runs["bow"].root, image_path, question, "--top", 2
    assert json.loads(zsvqa(*command, "--json").out) == asdict(result)
    lines = zsvqa(*command).out.splitlines()
    assert lines[0] == r"what color is the okapi\x1b[2j*"
    assert [line.split() for line in lines[2:4]] == [[f"{a.probability:.1%}", a.answer] for a in result.answers]


def test_ask_reports_invalid_input(zsvqa, runs, image_path, tmp_path):
    (tmp_path / "text.jpg").write_text("not an image")
    run = runs["bow"].root
    for arguments, message in [
        ((tmp_path, image_path, "What?"), "is not a run"),
        ((run, tmp_path / "text.jpg", "What?"), "cannot be read as an image"),
        ((run, tmp_path / "missing.jpg", "What?"), "missing.jpg"),
        ((run, image_path, " ?? "), "has no words"),
        ((run, image_path, "why " * 1000), "4,000 characters"),
        ((run, image_path, "What?", "--top", 0), "--top is 0"),
    ]:
        outcome = zsvqa("ask", *arguments)
        assert outcome.code == 1
        assert message in outcome.err
