"""Backward compatibility with release 0.2.0, commit d1dc5cc, which wrote the fixtures under `format_2/`.

The source is `format_1/questions.csv`, with `format_1/images.zip`. These calls wrote the fixtures, on a CPU in fp32:

- `experiment/`: `zsvqa run` with `EXPERIMENT_OPTIONS` and `--seeds 2`, then with `--seeds 0`. So `bow/` contains seed 2
  and `bow-seed0/` seed 0. `experiment/data/` is the prepared directory, and `effect.json` the result of `effect`.
- `export/`: `export(with_images=True)`, after the images were attached.
- `custom_run/`: `train` of `CUSTOM_MODEL` on zero_shot, for 2 epochs.
- `lora_run/`: `train` of a tiny random SmolVLM in `tiny_vlm/` on zero_shot with `LORA_OPTIONS`, for 1 epoch.
- `predictions/*.progress`: `predict`, interrupted after 8 of 19 rows, for `lora_run/`, for its base model, and for a
  mock server. `local_model_predictions.json` is the base model's output without an interruption.

The only manual edit is `source.location` in the manifest, an absolute path that was set to null. The expected
fingerprints and losses are also those of d1dc5cc. Never regenerate any of these with later code.
"""

import json
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
from support import get_shared_path

import zsvqa_hf

FIXTURE_DIRECTORY = Path(__file__).with_name("format_2")
SOURCE = FIXTURE_DIRECTORY.with_name("format_1") / "questions.csv"
IMAGE_ARCHIVE = SOURCE.with_name("images.zip")

PREPARED = "experiment/data"
EXPERIMENT_OPTIONS = ("--models", "bow", "--configs", "paired_seen", "paired_unseen")
CUSTOM_MODEL = "custom_model.py:BagClassifier"
LORA_OPTIONS = {"lora_rank": 2, "max_new_tokens": 4, "learning_rate": 0.01, "fp32": True}

ROW_COUNTS = {
    "standard": {"train": 160, "validation": 80},
    "zero_shot": {"train": 74, "validation": 13, "test": 19},
    "zero_shot_strict": {"train": 44, "validation": 10, "test": 9},
    "paired_seen": {"train": 129, "validation": 21, "test": 72},
    "paired_unseen": {"train": 129, "validation": 21, "test": 72},
}
FINGERPRINTS = {
    "questions.csv": {
        "standard": "330e4317a7bd1e59",
        "zero_shot": "537b9acdbfeebf21",
        "zero_shot_strict": "7592ca09c9232620",
        "paired_seen": "a2d8c21dce04351a",
        "paired_unseen": "1991afda1eaec810",
    },
    "multi_reference": {
        "standard": "8995e56cb431ddba",
        "zero_shot": "0f9965a5b500cb50",
        "zero_shot_strict": "0ef05378bfb24cca",
        "paired_seen": "773a752bcabe2258",
        "paired_unseen": "99cc2b4fc60d9a88",
    },
    "photos": {
        "standard": "6c3047c52ed0971d",
        "zero_shot": "2b4164c3d165f28b",
        "zero_shot_strict": "9637138080f04125",
        "paired_seen": "be7ed3c5ad38e9e0",
        "paired_unseen": "914ded880f4f40de",
    },
    "cocoqa.zip": {
        "standard": "e433bde61744a9ee",
        "zero_shot": "acf44764565b1fbe",
        "zero_shot_strict": "cb91e9d36a84804e",
        "paired_seen": "d6adf67ec947b475",
        "paired_unseen": "20d0c9d33310cdd4",
    },
}
NOUNS = """cat dog horse table chair lamp kite boat giraffe giraffes zebra umbrella vase pizza clock bench mouse mice
    knife knives child children puppy puppies bus buses woman women violin tractor lantern cactus walrus trumpet anchor
    teapot igloo otter badger falcon hammer ladder magnet napkin oyster parrot quilt rocket saddle tulip wagon yacht
    barrel candle dolphin engine fiddle goblet helmet island jacket kettle lizard mirror needle orchid pebble""".split()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A copy of the fixtures, as the current directory, with an empty cache."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format_2")
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def data_with_images(working_directory):
    """The prepared directory with its images attached."""
    return zsvqa_hf.prepare(PREPARED, "attached", images=IMAGE_ARCHIVE)


@pytest.fixture
def base_model(working_directory):
    """The base model of `lora_run/`, at the relative path that the run records."""
    shutil.copytree("lora_run/base_model", "tiny_vlm")
    return "./tiny_vlm"


class CompletionHandler(BaseHTTPRequestHandler):
    """Record each chat completion request, and respond with the text "new"."""

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        body = json.dumps({"choices": [{"message": {"content": "new"}, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def mock_server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), CompletionHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read_json(path):
    return json.loads(Path(path).read_text())


def read_fingerprints(directory):
    configs = read_json(Path(directory, "manifest.json"))["configs"]
    return {name: config["fingerprint"] for name, config in configs.items()}


def read_answers(path):
    return [prediction["answer"] for prediction in read_json(path)]


def read_losses(run_directory):
    return [epoch["loss"] for epoch in read_json(Path(run_directory, "run.json"))["curve"]]


def snapshot_files(directory):
    """Map each file to its content and modification time, which changes even if the same bytes are rewritten."""
    files = filter(Path.is_file, Path(directory).rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def write_multi_reference_corpus(path):
    """Write 1,200 rows with ten references each. Nouns follow a Zipf distribution, in questions and in answers."""
    rng = random.Random(0)
    noun_weights = [1 / rank for rank in range(1, len(NOUNS) + 1)]
    rows = []
    for index in range(1200):
        noun, *noun_answers = rng.choices(NOUNS, noun_weights, k=3)
        question_type, question, candidates = [
            ("color", f"What color is the {noun}?", rng.choices(["red", "blue", "dark green"], k=2)),
            ("counting", f"How many {noun} are there?", rng.choices(["one", "two", "three"], k=2)),
            ("object", f"What is behind the {noun}?", noun_answers),
        ][index % 3]
        image_id = index // 2
        rows.append(
            {
                "question_id": index,
                "image_id": image_id,
                "question": question,
                "question_type": question_type,
                "answers": rng.choices(candidates, [4, 1], k=10),
                "split": "train" if image_id % 4 else "val",
            }
        )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def replace_stored_answers(progress_path, answer):
    """Set every answer in a `.progress` file to `answer`, and return their row indices."""
    header, *lines = progress_path.read_text().splitlines()
    batches = [{row: [answer, truncated] for row, (_, truncated) in json.loads(line).items()} for line in lines]
    progress_path.write_text("\n".join([header, *map(json.dumps, batches)]) + "\n")
    return {int(row) for batch in batches for row in batch}


def test_prepare_reproduces_stored_fingerprints(tmp_path):
    assert read_fingerprints(FIXTURE_DIRECTORY / PREPARED) == FINGERPRINTS["questions.csv"]
    assert read_fingerprints(zsvqa_hf.prepare(SOURCE, tmp_path / "prepared")) == FINGERPRINTS["questions.csv"]


def test_prepare_reproduces_fingerprints_with_multiple_references_and_nonzero_seed(tmp_path):
    source = write_multi_reference_corpus(tmp_path / "questions.jsonl")
    directory = zsvqa_hf.prepare(source, tmp_path / "prepared", seed=7)
    assert "answers" in zsvqa_hf.Prepared.open(directory).read("standard", "train").column_names
    assert read_fingerprints(directory) == FINGERPRINTS["multi_reference"]


@pytest.mark.slow
@pytest.mark.parametrize("source_name", ["photos", "cocoqa.zip"])
def test_prepare_reproduces_fingerprints_of_real_data(tmp_path, source_name):
    directory = zsvqa_hf.prepare(get_shared_path(f"data/{source_name}"), tmp_path / "prepared")
    assert read_fingerprints(directory) == FINGERPRINTS[source_name]


@pytest.mark.parametrize("directory", [PREPARED, "export"])
def test_load_dataset_reads_all_configs(working_directory, tmp_path, directory):
    for config, expected in ROW_COUNTS.items():
        dataset = datasets.load_dataset(str(working_directory / directory), config, cache_dir=tmp_path / "hf")
        assert dataset.num_rows == expected


@pytest.mark.parametrize("directory", [PREPARED, "export"])
def test_load_reads_all_configs(working_directory, directory):
    assert {config: zsvqa_hf.load(directory, config).num_rows for config in ROW_COUNTS} == ROW_COUNTS


@pytest.mark.parametrize("directory", [PREPARED, "export"])
def test_audit_passes_without_modifying_files(working_directory, zsvqa, directory):
    snapshot = snapshot_files(directory)
    assert zsvqa("audit", directory).code == 0
    assert snapshot_files(directory) == snapshot


@pytest.mark.parametrize("directory", [PREPARED, "export"])
def test_paired_configs_keep_held_out_words(working_directory, directory):
    prepared = zsvqa_hf.Prepared.open(directory)
    stored_configs = read_json(f"{PREPARED}/manifest.json")["configs"]
    for config, in_training in ("paired_seen", True), ("paired_unseen", False):
        words = prepared.held_out_words(config)
        assert words.keys() == stored_configs[config]["words"].keys()
        assert any(word.in_training for word in words.values()) == in_training
        word_locations = list(prepared.word_places(config, "test"))
        assert (word_locations.count("question"), word_locations.count("control")) == (9, 63)


def test_prepare_from_export_keeps_fingerprints_and_images(working_directory):
    directory = zsvqa_hf.prepare("export", "imported")
    assert read_fingerprints(directory) == FINGERPRINTS["questions.csv"]
    image_paths = zsvqa_hf.Prepared.open(directory).image_paths()
    assert sorted(image_paths) == list(range(1, 61))
    assert all(Path(path).is_file() for path in image_paths.values())


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [(0, 2), (2,)], ids=["seeds_0_2", "seed_2"])
def test_run_reuses_stored_runs_for_any_seed_order(working_directory, zsvqa, seeds):
    assert read_json("experiment/runs/paired_seen/bow/run.json")["settings"]["seed"] == 2
    snapshot = snapshot_files("experiment/runs")
    result = zsvqa("run", SOURCE, "experiment", *EXPERIMENT_OPTIONS, "--seeds", *seeds)
    assert result.code == 0, result.err
    assert snapshot_files("experiment/runs") == snapshot
    assert read_fingerprints(PREPARED) == FINGERPRINTS["questions.csv"]


def test_effect_reproduces_stored_point_estimates(working_directory):
    seen, unseen = (sorted(Path("experiment/runs", config).iterdir()) for config in ("paired_seen", "paired_unseen"))
    actual, expected = zsvqa_hf.effect(PREPARED, seen=seen, unseen=unseen), read_json("effect.json")

    def get_point_estimates(groups):
        keys = "count", "seen", "unseen", "cost"
        return {(name, key): groups[name][key] for name in ("question", "answer", "control") for key in keys}

    assert get_point_estimates(actual) == pytest.approx(get_point_estimates(expected))
    for question_type, groups in expected["per_type"].items():
        assert get_point_estimates(actual["per_type"][question_type]) == pytest.approx(get_point_estimates(groups))


@pytest.mark.parametrize("run_directory", ["custom_run", "lora_run", "experiment/runs/paired_unseen/bow"])
def test_score_reproduces_stored_metrics(working_directory, zsvqa, run_directory):
    actual = json.loads(zsvqa("score", "--data", PREPARED, "--pred_ann", run_directory, "--json").out)
    expected = read_json(f"{run_directory}/metrics.json")
    for metric in "count", "accuracy", "arithmetic_mpt", "normalized_harmonic_mpt":
        assert actual[metric] == pytest.approx(expected[metric], abs=1e-6)


def test_custom_run_reproduces_stored_predictions(working_directory):
    zsvqa_hf.predict("custom_run", PREPARED, "new.json", code=CUSTOM_MODEL)
    assert read_json("new.json") == read_json("custom_run/predictions.json")


def test_custom_run_resumes_from_checkpoint(working_directory):
    stored_losses = read_losses("custom_run")
    zsvqa_hf.train(PREPARED, "zero_shot", CUSTOM_MODEL, "custom_run", epochs=3, fp32=True)
    assert read_losses("custom_run") == [*stored_losses, pytest.approx(1.29946, rel=1e-4)]


@pytest.mark.slow
def test_lora_run_reproduces_stored_predictions(data_with_images):
    zsvqa_hf.predict("lora_run", data_with_images, "new.json")
    assert read_json("new.json") == read_json("lora_run/predictions.json")


@pytest.mark.slow
def test_lora_run_resumes_from_checkpoint(data_with_images, base_model):
    stored_losses = read_losses("lora_run")
    zsvqa_hf.train(data_with_images, "zero_shot", base_model, "lora_run", epochs=2, **LORA_OPTIONS)
    assert read_losses("lora_run") == [*stored_losses, pytest.approx(19.8361, rel=1e-3)]


@pytest.mark.parametrize(
    ("model", "options", "output_name", "expected_path"),
    [
        ("lora_run", {}, "lora_run.json", "lora_run/predictions.json"),
        ("./tiny_vlm", {"max_new_tokens": 4, "fp32": True}, "local_model.json", "local_model_predictions.json"),
    ],
    ids=["run", "local_model"],
)
def test_predict_resumes_from_progress_file(data_with_images, base_model, model, options, output_name, expected_path):
    output_path, progress_path = Path("predictions", output_name), Path("predictions", f"{output_name}.progress")
    stored_rows = replace_stored_answers(progress_path, "sentinel")  # a recomputed row would lose this answer
    assert len(stored_rows) == 8
    zsvqa_hf.predict(model, data_with_images, output_path, config="zero_shot", **options)
    expected = ["sentinel" if row in stored_rows else answer for row, answer in enumerate(read_answers(expected_path))]
    assert read_answers(output_path) == expected
    assert not progress_path.exists()


def test_served_predict_requests_only_rows_missing_from_progress_file(data_with_images, mock_server):
    url, output_path = f"http://127.0.0.1:{mock_server.server_port}/v1", "predictions/served_model.json"
    zsvqa_hf.predict("mock/served-model", data_with_images, output_path, config="zero_shot", server=url)
    stored_answers = {row: f"stored {number}" for number, row in enumerate([0, 10, 1, 2, 3, 7, 4, 5], start=1)}
    assert read_answers(output_path) == [stored_answers.get(row, "new") for row in range(19)]
    assert len(mock_server.requests) == 19 - len(stored_answers)
    assert read_json(f"{output_path}.about.json")["cut_off"] == 1  # "stored 3" was truncated
    assert not Path(f"{output_path}.progress").exists()
