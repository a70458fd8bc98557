import os

import pytest

URL_VARIABLES = {"corenlp": "ZSVQA_CORENLP", "languagetool": "ZSVQA_LANGUAGETOOL"}
SERVER_URLS = {server: os.environ.get(variable) for server, variable in URL_VARIABLES.items()}


@pytest.fixture(autouse=True)
def environment_without_server_urls(monkeypatch):
    for variable in URL_VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


def require_server_url(server):
    return SERVER_URLS[server] or pytest.skip(f"needs `zsvqa serve {server}`, and its URL in {URL_VARIABLES[server]}")


@pytest.fixture
def corenlp():
    return require_server_url("corenlp")


@pytest.fixture
def languagetool():
    return require_server_url("languagetool")


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
