"""Tests against the real servers. A loopback proxy records the requests and injects errors."""

import socket
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import psutil
import pytest
import requests

from zsvqa_hf import ZsvqaError, profile
from zsvqa_hf.profiling.cache import compute_cached
from zsvqa_hf.profiling.grammar import LanguageTool
from zsvqa_hf.profiling.syntax import CoreNLP
from zsvqa_hf.profiling.trees import get_leaves, read_trees


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "cache"))


class RecordingProxy(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        status, content = self.server.get_error_status(body), b"no"
        if not status:
            headers = {"Content-Type": self.headers["Content-Type"]}
            response = requests.post(self.server.target + self.path, body, headers=headers, proxies={"http": ""})
            status, content = response.status_code, response.content
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy():
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingProxy) as server:
        server.url, server.bodies, server.get_error_status = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            lambda _: None,
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_parses_are_aligned_with_texts(corenlp):
    texts = ["One. Two.", "\u200b", "a\u2028b\nc", "5%25 + 1 1/2 (x)", "😀 café", "One. Two."]
    leaves = [[get_leaves(tree) for tree in read_trees(parse, "test")] for parse in CoreNLP(corenlp).parse(texts)]
    assert [" ".join(trees[0]) if trees else None for trees in leaves] == [
        "One . Two .", None, "a b c", "5 % 25 + 1\xa01/2 -LRB- x -RRB-", "😀 café", "One . Two .",
    ]  # fmt: skip


@pytest.mark.slow
def test_syntax_measures_server_parses(corenlp):
    similar, varied = profile(
        {
            "alike": ["The dog sees a cat.", "The man eats a cake.", "The girl rides a horse.", "long " * 300],
            "varied": ["Stop!", "Why did she leave so early?", "a red bus in the rain"],
        },
        measures="syntax",
        corenlp=corenlp,
    )
    assert (similar["syntax"]["trees"], similar["syntax"]["skipped"]) == (3, 1)
    assert similar["syntax"]["tags"]["mean"] == pytest.approx(1)
    assert varied["syntax"]["tags"]["mean"] < 0.2


@pytest.mark.slow
def test_grammar_excludes_case_and_whitespace_matches(languagetool):
    formatting = ["i live in england", "Hello ,  the dog 's here ."]
    errors = ["She ate a apple.", "He ate a orange.", "It is a beautifull day.", "It is (not closed."]
    grammar = profile(formatting + errors, measures="grammar", languagetool=f"{languagetool}/v2/")[0]["grammar"]
    assert all(LanguageTool(languagetool).check(formatting))
    assert grammar["rules"] == {"EN_A_VS_AN": 2, "MORFOLOGIK_RULE_EN_US": 1, "EN_UNPAIRED_BRACKETS": 1}
    assert (grammar["error_types"], grammar["errors_per_text"]) == (3, 4 / 6)
    assert grammar["errors_per_text_without_spelling"] == 3 / 6


@pytest.mark.slow
def test_batched_check_equals_single_requests(languagetool):
    texts = [
        "😀😀😀😀😀😀😀😀 Fine",
        "It is a apple",
        "This is a",
        "Apple pie is the",
        "The end (is",
        "Near) now",
        "It teh",
    ]
    for text, matches in zip(texts, LanguageTool(languagetool).check(texts), strict=True):
        response = requests.post(f"{languagetool}/v2/check", {"text": text, "language": "en-US"}, proxies={"http": ""})
        expected = [(m["rule"]["id"], text[m["offset"] :][: m["length"]]) for m in response.json()["matches"]]
        assert [(match.rule, match.flagged) for match in matches] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("server", "measure"), [("corenlp", "syntax"), ("languagetool", "grammar")])
def test_interrupted_profile_resumes_from_cache(request, proxy, server, measure):
    proxy.target = request.getfixturevalue(server)
    texts = [f"The number {number} is on the side of a very large red bus." for number in range(200)]
    options = {"measures": measure, server: proxy.url}
    proxy.get_error_status = lambda body: 500 if b"199" in body else None
    assert "The number 199" in profile(texts, **options)[0]["left_out"][measure]

    proxy.bodies.clear()
    proxy.get_error_status = lambda body: 413 if len(body) > 1000 else None  # simulates a request size limit
    (resumed,) = profile(texts, **options)
    assert resumed[measure]["trees" if measure == "syntax" else "texts"] == 200
    assert b"199" in b"".join(proxy.bodies)
    assert b"number 7 " not in b"".join(proxy.bodies).replace(b"+", b" ")

    proxy.bodies.clear()
    assert profile(texts, **options) == [resumed]
    assert len(proxy.bodies) == 1  # the request that identifies the server


def test_cache_from_first_release_is_readable(tmp_path):
    key = bytes.fromhex("e4b899b4ac4ec8f214d5ad2fa57265223440bccd68ef66c97c896c2e0c7853de")  # as that release wrote it
    (directory := tmp_path / "cache/profile").mkdir(parents=True)
    with closing(sqlite3.connect(directory / "answers.sqlite")) as database, database:
        database.executescript("CREATE TABLE answers (key BLOB PRIMARY KEY, answer BLOB); PRAGMA user_version = 1")
        database.execute("INSERT INTO answers VALUES (?, ?)", (key, b'"(N x)"'))
    fingerprint = ["CoreNLP", {"b": 1, "a": 2}]
    assert compute_cached(["A café."], pytest.fail, fingerprint=fingerprint, schema=str, label="") == ["(N x)"]


@pytest.mark.slow
def test_newer_cache_format_is_rejected(languagetool, tmp_path):
    profile(["Hello."], measures="grammar", languagetool=languagetool)
    sqlite3.connect(tmp_path / "cache/profile/answers.sqlite").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(ZsvqaError, match="format 2"):
        profile(["Hello."], measures="grammar", languagetool=languagetool)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["corenlp", "languagetool"])
def test_server_listens_on_loopback_only(request, server):
    port = urlsplit(request.getfixturevalue(server)).port
    listening = {c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.laddr.port == port}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


@pytest.mark.slow
def test_client_ignores_proxy_variables(languagetool, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert profile(["Hello."], measures="grammar", languagetool=languagetool)[0]["grammar"]["texts"] == 1
    assert proxy.bodies == []


@pytest.mark.parametrize(
    ("status", "message"), [(307, "returned HTTP 307"), (200, "did not return a CoreNLP response")]
)
def test_unrecognized_server_receives_no_corpus_text(proxy, status, message):
    proxy.get_error_status = lambda _: status
    assert message in profile(["private", "words"], measures="syntax", corenlp=proxy.url)[0]["left_out"]["syntax"]
    assert [b"private" in body for body in proxy.bodies] == [False]


def test_grammar_is_skipped_if_server_is_unreachable():
    with socket.socket() as bound_socket:  # bound, and not listening
        bound_socket.bind(("127.0.0.1", 0))
        (result,) = profile(
            ["Hello."], measures="words,grammar", languagetool=f"127.0.0.1:{bound_socket.getsockname()[1]}"
        )
    assert result["tokens"] == 2
    assert "No LanguageTool server responds" in result["left_out"]["grammar"]


def test_serve_reports_unusable_port_and_missing_java(zsvqa, proxy, monkeypatch):
    assert (
        "Choose another with `zsvqa serve --port N corenlp`"
        in zsvqa("serve", "corenlp", "--port", proxy.server_port).err
    )
    assert "--port is 70000" in zsvqa("serve", "corenlp", "--port", 70_000).err
    monkeypatch.setenv("PATH", "")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    assert "`java` is not on the PATH" in zsvqa("serve", "corenlp", "--port", port).err
