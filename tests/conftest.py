import logging
import os
from dataclasses import dataclass

import pytest
from hypothesis import settings

from zsvqa_hf.cli import main

pytest_plugins = ["support.model_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    os.environ["ZSVQA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@dataclass
class CommandResult:
    code: int
    out: str
    err: str


@pytest.fixture
def zsvqa(capsys):
    """A function that runs the command in this process, which saves the imports."""

    def run(*args):
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        logging.getLogger("zsvqa_hf").handlers.clear()  # they write to this test's stream
        out, err = capsys.readouterr()
        code = exit_info.value.code
        return CommandResult(1, out, err + code) if isinstance(code, str) else CommandResult(code or 0, out, err)

    return run


@pytest.fixture(scope="session")
def demo_source(tmp_path_factory):
    """A small synthetic corpus in TDIUC's layout, with images."""
    from zsvqa_hf.sources.demo import write_demo

    directory = tmp_path_factory.mktemp("demo")
    write_demo(directory, images=150)
    return directory


@pytest.fixture(scope="session")
def prepared(demo_source, tmp_path_factory):
    """`demo_source`, prepared. Tests must not change it."""
    import zsvqa_hf

    return zsvqa_hf.prepare(demo_source, tmp_path_factory.mktemp("prepared"))


@pytest.fixture(scope="session")
def data(prepared):
    from zsvqa_hf import Prepared

    return Prepared.open(prepared)


@pytest.fixture(scope="session")
def unseen_answer_data(demo_source, data, tmp_path_factory):
    """The demo with a higher threshold for color, so that the rare colors are absent from the training answers."""
    from zsvqa_hf import Prepared, prepare

    thresholds = {name: words.threshold for name, words in data.get_config("zero_shot").types.items()} | {"color": 7}
    return Prepared.open(prepare(demo_source, tmp_path_factory.mktemp("unseen_answers"), thresholds=thresholds))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
