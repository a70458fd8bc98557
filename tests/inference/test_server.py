"""`predict` against a real `transformers serve`, and against a mock for each failure mode."""

import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from zsvqa_hf import ZsvqaError, predict, prepare
from zsvqa_hf.inference.backends import create_backend
from zsvqa_hf.inference.backends.endpoint import Endpoint
from zsvqa_hf.inference.requests import Requests
from zsvqa_hf.io.images import open_rgb
from zsvqa_hf.scoring.predictions import read_metadata
from zsvqa_hf.specs.inference import PredictSpec
from zsvqa_hf.vlm.prompting import DEFAULT_PROMPT

KEY = "sk-not-a-real-key"
JOB = {"config": "zero_shot", "per_type": 3, "prompt": "{question}", "max_new_tokens": 4}


def make_response(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = fields.pop("messages")[0]["content"]
        image, text = (
            (None, content) if isinstance(content, str) else (content[0]["image_url"]["url"], content[1]["text"])
        )
        request = {"key": self.headers["Authorization"], "headers": str(self.headers), "image": image, "text": text}
        self.server.requests.append(request | {"fields": fields})
        status, body = self.server.validate(fields) or self.server.respond(text)
        self.send_response(status)
        self.send_header("Retry-After-Ms", "1")
        if status == 307:
            self.send_header("Location", body)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@contextmanager
def start_mock_server():
    """Start a server that echoes each question, unless its `respond` is replaced."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.respond, server.url = [], make_response, f"http://127.0.0.1:{server.server_port}/v1"
        server.validate = lambda fields: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("SERVER_KEY", KEY)
    with start_mock_server() as server:
        yield server


def has_echoed_questions(output, data):
    rows = data.read("zero_shot", "test")
    questions_by_id = dict(zip(rows["question_id"].to_pylist(), rows["question"].to_pylist(), strict=True))
    return all(row["answer"] == questions_by_id[row["question_id"]] for row in json.loads(output.read_text()))


def send_requests(server, image_paths, image_indices, completed_rows=()):
    backend = create_backend(PredictSpec("model", "data", "output.json", server=server.url, concurrency=1))
    questions = pa.table({"question": ["Why?"] * len(image_indices)})
    list(backend.generate(Requests(questions, image_paths, np.array(image_indices), completed_rows)))


@pytest.mark.slow
def test_predict_with_server_imports_no_torch_spacy_or_datasets(mock, data, tmp_path):
    output = tmp_path / "a.json"
    flags = ["--config", "zero_shot", "--per-type", "1", "--prompt", "{question}", "--server", mock.url]
    command = ["-m", "zsvqa_hf", "predict", "org/model", "--data", data.root, "--output", output, *flags]
    process = subprocess.run([sys.executable, "-v", *command], capture_output=True, text=True, check=True)
    modules = {line.split("'")[1] for line in process.stderr.splitlines() if line.startswith("import '")}
    assert {"zsvqa_hf.inference.predict", "zsvqa_hf.inference.generation"} <= modules
    assert not modules & {"torch", "spacy", "datasets"}
    assert has_echoed_questions(output, data)


def test_concurrent_completions_are_matched_to_their_rows(zsvqa, mock, data, tmp_path):
    barrier = threading.Barrier(4, timeout=30)
    mock.respond = lambda text: (len(mock.requests) <= 4 and barrier.wait(), make_response(text))[1]
    flags = "--config", "zero_shot", "--prompt", "{question}", "--server", mock.url, "--concurrency", 4
    flags += "--api-key-env", "SERVER_KEY"
    assert zsvqa("predict", "org/model", "--data", data.root, "--output", tmp_path / "a.json", *flags).code == 0
    assert has_echoed_questions(tmp_path / "a.json", data)
    assert {request["key"] for request in mock.requests} == {f"Bearer {KEY}"}
    assert not any(secret in path.read_text() for path in tmp_path.iterdir() for secret in (KEY, "127.0.0.1"))


def test_requests_are_grouped_by_image(mock, image_paths):
    send_requests(mock, image_paths, [0, 1, 2, 0, 1, 2], completed_rows={5})
    assert [len(list(same)) for _, same in groupby(request["image"] for request in mock.requests)] == [2, 2, 1]


def test_image_is_sent_upright_without_metadata(mock, tmp_path):
    exif = Image.Exif()
    exif.update({274: 6, 315: "Ann Author"})
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    send_requests(mock, [str(tmp_path / "a.jpg")], [0])
    sent = base64.b64decode(mock.requests[0]["image"].removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(sent)).size == (20, 40)
    assert b"Ann Author" not in sent


def test_transient_server_errors_are_retried(mock, data, tmp_path):
    failures = [(status, {}) for status in (429, 500, 503)]
    mock.respond = lambda text: failures.pop() if failures else make_response(text)
    assert has_echoed_questions(predict("m", data, tmp_path / "a.json", server=mock.url, concurrency=1, **JOB), data)


@pytest.mark.parametrize(
    "failure",
    [
        (500, {}),
        (400, {"error": {"message": "too long"}}),
        (401, {"error": {"message": f"Wrong key: {KEY}"}}),
        (200, {"error": {"message": "out of memory"}}),
        (200, {"choices": []}),
        (200, "<html>"),
        make_response("half a", "abort"),
    ],
)
def test_failed_request_is_not_stored_and_job_resumes(mock, data, failure, tmp_path):
    output, mock.respond = tmp_path / "a.json", lambda text: make_response(text) if len(mock.requests) <= 5 else failure
    with pytest.raises(ZsvqaError, match="returned no completion") as error:
        predict("m", data, output, server=mock.url, concurrency=1, api_key_env="SERVER_KEY", **JOB)
    assert KEY not in str(error.value) + (tmp_path / "a.json.progress").read_text()
    assert not output.exists()
    with start_mock_server() as restarted:
        with pytest.raises(ZsvqaError, match="unfinished predictions of another model"):
            predict("other", data, output, server=restarted.url, **JOB)
        with pytest.raises(ZsvqaError, match="a server at another address"):
            predict("m", data, output, server=restarted.url, **JOB)
        predict("m", data, output, server=restarted.url, allow_server_change=True, **JOB)
    assert has_echoed_questions(output, data)
    assert len(restarted.requests) == len(json.loads(output.read_text())) - 5


def test_truncated_completions_are_counted(mock, data, tmp_path):
    responses = [make_response("It is a", "length"), make_response(None, "length")]
    mock.respond = lambda text: responses.pop() if responses else make_response("yes")
    assert read_metadata(predict("m", data, tmp_path / "a.json", server=mock.url, concurrency=1, **JOB)).cut_off == 2


def test_api_key_is_not_sent_to_redirect_or_proxy(mock, data, tmp_path, monkeypatch):
    with start_mock_server() as other_server:
        for name in "OPENAI_BASE_URL", "http_proxy", "HTTP_PROXY", "ALL_PROXY":
            monkeypatch.setenv(name, other_server.url)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        mock.respond = lambda text: (307, f"{other_server.url}/chat/completions")
        with pytest.raises(ZsvqaError, match="redirect's target URL"):
            predict("m", data, tmp_path / "a.json", server=mock.url, **JOB)
    assert not other_server.requests


def test_invalid_options_are_rejected_before_any_request(mock, data, tmp_path):
    for options, message in [
        ({"server": ""}, "is not an HTTP URL"),
        ({"server": mock.url.removeprefix("http://")}, "is not an HTTP URL"),
        ({"server": mock.url.replace("//", "//ann:secret@")}, "must not contain a password"),
        ({"server": mock.url, "processor_options": {"size": 1}}, "has its own processor"),
        ({"server": mock.url, "fp32": True}, "chooses its own precision"),
        ({"server": mock.url, "code": "model.py:Model"}, "Leave out `code=`"),
        ({"server": mock.url, "concurrency": 0}, "`concurrency=` is 0"),
        ({"server": mock.url, "timeout": 0}, "`timeout=` is 0"),
        ({"server": mock.url, "api_key_env": KEY}, "^The environment variable in `api_key_env=` is unset"),
        ({"server": mock.url, "request_options": {"stream": True}}, "cannot set stream"),
        ({"server": mock.url, "request_options": {"seed": object()}}, "must map names to JSON values"),
    ]:
        with pytest.raises(ZsvqaError, match=message):
            predict("m", data, tmp_path / "a.json", **JOB, **options)
    assert not mock.requests
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("api_key_env", [None, "SERVER_KEY"])
def test_openai_variables_are_not_sent_to_other_servers(mock, data, tmp_path, monkeypatch, api_key_env):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: private\nUser-Agent: private")
    predict("m", data, tmp_path / "a.json", server=mock.url, api_key_env=api_key_env, **JOB)
    assert {request["key"] for request in mock.requests} == {f"Bearer {KEY}" if api_key_env else None}
    assert not any("private" in request["headers"] for request in mock.requests)


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://API.openai.com:443/v1/", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.invalid/v1", False),
        ("https://server.invalid/api.openai.com", False),
    ],
)
def test_default_key_is_resolved_only_for_openai_address(monkeypatch, url, is_openai):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    endpoint = Endpoint.resolve(url)  # opens no connection
    assert (endpoint.is_openai, endpoint.api_key) == (is_openai, KEY if is_openai else "")


def test_finished_job_is_identified_by_normalized_address(mock, data, tmp_path):
    output = predict("m", data, tmp_path / "a.json", server=mock.url, **JOB)
    mock.requests.clear()
    predict("m", data, output, server=f"{mock.url}/", **JOB)
    with pytest.raises(ZsvqaError, match="a server at another address"):
        predict("m", data, output, server=f"{mock.url}/other", **JOB)
    assert not mock.requests


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *[("jpg", mode) for mode in ("RGB", "L", "CMYK")],
        *[("png", mode) for mode in ("RGB", "RGBA", "P", "I;16")],
        *[(suffix, "RGB") for suffix in ("webp", "gif", "bmp", "tiff")],
    ],
)
def test_image_format_is_sent_as_rgb_with_matching_mime_type(mock, tmp_path, suffix, mode):
    path = tmp_path / f"image.{suffix}"
    Image.linear_gradient("L").resize((40, 20)).convert(mode).save(path)
    path.write_bytes(path.read_bytes() + b"trailing data")
    send_requests(mock, [str(path)], [0])
    prefix, encoded = mock.requests[0]["image"].split(",")
    sent = Image.open(io.BytesIO(content := base64.b64decode(encoded)))
    assert (prefix, sent.mode) == (f"data:{sent.get_format_mimetype()};base64", "RGB")
    assert np.abs(np.array(sent, int) - np.array(open_rgb(path))).max() <= (3 if suffix == "jpg" else 0)
    assert b"trailing data" not in content


@pytest.mark.parametrize(
    "refusal",
    [
        make_response(None),
        make_response("partial", "content_filter"),
        (200, {"choices": [{"finish_reason": "content_filter"}]}),
        (200, {"choices": [{"message": {"content": None, "refusal": "No."}}]}),
        (200, {"choices": []}),
        (400, {"error": {"code": "content_policy_violation"}}),
        (400, {"error": {"message": "The image may contain inappropriate content."}}),
    ],
)
def test_refused_rows_are_stored_counted_and_not_requested_again(mock, data, refusal, tmp_path):
    output, job = tmp_path / "a.json", JOB | {"server": mock.url, "concurrency": 1}
    responses = {1: refusal, 6: (404, {})}
    mock.respond = lambda text: responses.get(len(mock.requests)) or make_response(text)
    with pytest.raises(ZsvqaError, match="status 404"):
        predict("m", data, output, **job)
    answers = [row["answer"] for row in json.loads(predict("m", data, output, **job).read_text())]
    assert [index for index, answer in enumerate(answers) if not answer] == [0]
    assert f"m refused 1 of {len(answers)} questions" in read_metadata(output).notes[-1]


@pytest.mark.parametrize(
    ("response", "hint"),
    [
        (make_response(""), "accepts images"),
        (make_response(None), "accepts images"),
        (make_response(None, "length"), "Raise `max_new_tokens=`"),
    ],
)
def test_job_stops_if_first_completions_are_empty(mock, data, response, hint, tmp_path):
    mock.respond = lambda text: response
    with pytest.raises(ZsvqaError, match=f"The first 16 completions of m are all empty or refused.*{hint}"):
        predict("m", data, tmp_path / "a.json", config="zero_shot", server=mock.url, concurrency=1)
    assert len(mock.requests) == 16
    assert not list(tmp_path.iterdir())


def test_one_filtered_image_with_many_rows_does_not_stop_job(mock, image_paths):
    mock.respond = lambda text: make_response(None if len(mock.requests) <= 20 else text)
    send_requests(mock, image_paths, [0] * 20 + [1])
    assert len(mock.requests) == 21


def reject_sampling_parameters(fields):
    for name, code in ("max_tokens", "unsupported_parameter"), ("temperature", "unsupported_value"):
        if name in fields:
            return 400, {"error": {"message": f"'{name}' is not supported.", "param": name, "code": code}}
    return None


def test_parameters_adapt_to_reasoning_model(mock, data, tmp_path):
    mock.validate = reject_sampling_parameters
    output = predict("m", data, tmp_path / "a.json", server=mock.url, concurrency=1, **JOB)
    assert has_echoed_questions(output, data)
    assert len(mock.requests) == len(json.loads(output.read_text())) + 2
    assert mock.requests[-1]["fields"] == {"model": "m", "max_completion_tokens": 4 + 8192}
    assert "does not support temperature 0" in read_metadata(output).notes[-1]
    with pytest.raises(ZsvqaError, match="'temperature' is not supported"):
        predict("m", data, tmp_path / "b.json", server=mock.url, request_options={"temperature": 0.5}, **JOB)


def test_request_options_are_sent_and_identify_job(zsvqa, mock, data, tmp_path):
    command = ["predict", "m", "--data", data.root, "--output", tmp_path / "a.json", "--server", mock.url]
    command += ["--config", "zero_shot", "--per-type", 1]
    options = "temperature=null", "max_completion_tokens=50", 'template={"thinking": false}'
    assert zsvqa(*command, *(f"--request-option={option}" for option in options)).code == 0
    assert mock.requests[0]["fields"] == {"model": "m", "max_completion_tokens": 50, "template": {"thinking": False}}
    assert "differ in request_options" in zsvqa(*command).err


@pytest.mark.slow
def test_hung_request_is_retried_after_timeout(mock, data, tmp_path):
    finished = threading.Event()
    mock.respond = lambda text: (len(mock.requests) == 1 and finished.wait(60), make_response(text))[1]
    output = predict("m", data, tmp_path / "a.json", server=mock.url, timeout=1, concurrency=1, **JOB)
    finished.set()
    assert mock.requests[0]["text"] == mock.requests[1]["text"]
    assert has_echoed_questions(output, data)


@pytest.mark.slow
def test_sigint_ends_hung_request(mock, data, tmp_path):
    requested, finished = threading.Event(), threading.Event()
    mock.respond = lambda text: (requested.set(), finished.wait(120), make_response(text))[-1]
    flags = ["--data", data.root, "--output", tmp_path / "a.json", "--config", "zero_shot", "--server", mock.url]
    process = subprocess.Popen(
        [sys.executable, "-m", "zsvqa_hf", "predict", "m", *flags],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    )
    try:
        while not requested.wait(0.2):
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(15) == 130
    finally:
        process.kill()
        finished.set()


@pytest.fixture(scope="module")
def yes_no_data(data, tmp_path_factory):
    """A dataset without images and without the answer "does not apply"."""
    directory = tmp_path_factory.mktemp("yes_no")
    rows = data.read("standard", "train+validation", ["question_id", "image_id", "question", "question_type"])
    answers = pa.array(["yes" if index % 2 else "no" for index in range(len(rows))])
    pq.write_table(rows.append_column("answer", answers), directory / "rows.parquet")
    return prepare(directory / "rows.parquet", directory / "prepared")


@pytest.mark.slow
def test_default_prompt_is_derived_unless_job_has_former_default(mock, yes_no_data, tmp_path):
    job = {"config": "standard", "per_type": 1, "server": mock.url, "no_images": True, "concurrency": 1}
    predict("m", yes_no_data, tmp_path / "new.json", **job)
    assert read_metadata(tmp_path / "new.json").details["prompt"] == "Question: {question}\nAnswer with a single word."
    assert all(request["text"].startswith("Question: ") for request in mock.requests)
    mock.requests.clear()
    mock.respond = lambda text: (404, {}) if len(mock.requests) == 3 else make_response(text)
    with pytest.raises(ZsvqaError, match="status 404"):
        predict("m", yes_no_data, tmp_path / "old.json", prompt=DEFAULT_PROMPT, **job)
    for _ in range(2):
        output = predict("m", yes_no_data, tmp_path / "old.json", **job)
    assert all("does not apply" in request["text"] for request in mock.requests)
    assert len(mock.requests) == len(json.loads(output.read_text())) + 1


def test_blind_baseline_sends_no_images_and_can_be_compared(zsvqa, mock, data, tmp_path):
    blind = predict("m", data, tmp_path / "blind.json", server=mock.url, no_images=True, **JOB)
    assert {request["image"] for request in mock.requests} == {None}
    assert read_metadata(blind).model == "m (no images)"
    with pytest.raises(ZsvqaError, match="differ in pictures, no_images"):
        predict("m", data, blind, server=mock.url, **JOB)
    sighted = predict("m", data, tmp_path / "sighted.json", server=mock.url, **JOB)
    outcome = zsvqa("compare", sighted, blind, "--data", data.root)
    assert outcome.code == 0
    assert "answered without the images" in outcome.out + outcome.err


@contextmanager
def start_transformers_server(model, log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, *flags]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        deadline = time.monotonic() + 180
        while "Uvicorn running" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_transformers_server_matches_local_model(tiny_vlm, data, tmp_path):
    with start_transformers_server(tiny_vlm("llava"), tmp_path / "log") as url:
        served = predict(tiny_vlm("llava"), data, tmp_path / "served.json", server=url, concurrency=4, **JOB)
    local = predict(tiny_vlm("llava"), data, tmp_path / "local.json", fp32=True, **JOB)
    assert json.loads(served.read_text()) == json.loads(local.read_text())
    assert len({row["answer"] for row in json.loads(local.read_text())}) > 1
    assert read_metadata(served).cut_off > 0
