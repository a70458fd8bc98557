"""What the digest of a user's class covers, and what it ignores."""

import linecache
import sys
import threading
import uuid
from textwrap import dedent
from types import ModuleType

import pytest
from torch import nn

from zsvqa_hf.models.custom.recipe import create_custom_recipe

FILES = {
    "mine.py": """
        import functools
        import logging
        import os
        from dataclasses import dataclass
        from pathlib import Path

        import numpy as np
        import torch
        import helpers
        from base import Base
        from torch.nn import ReLU as Activation

        logger = logging.getLogger(__name__)
        DATA, DEVICE, UNUSED = Path(__file__).parent / "data", "cpu", 1
        SETTINGS = {"names": {"a", "b"}, "table": torch.ones(2, dtype=torch.bfloat16), "array": np.zeros(3)}
        SETTINGS["depth"] = 2
        SCALES = {"half": lambda x: x / 2, "double": lambda x: x * 2}

        @dataclass(frozen=True)
        class Config:
            width: int = 4

        CONFIG = Config(width=5)

        @functools.cache
        def get_offset():
            return 10

        def create_class(size):
            scale = SCALES["half"]

            class Mine(Base):
                def __init__(self, vocabulary, image_size, dropout=0.1):
                    "The docstring."
                    from lazy import FACTOR
                    logger.info(DATA, DEVICE, SETTINGS, CONFIG, FACTOR, os.getenv("MINE_WIDTH"), os.environ["RANK"])
                    self.values = scale(size), helpers.get_bias(), get_offset(), Activation()

                @torch.no_grad()
                def reset(self):
                    return 20

                @property
                def width(self):
                    return 30

            return Mine

        Mine = create_class(8)
        Mine.temperature = 1.5
    """,
    "base.py": """
        from torch import nn

        class Base(nn.Module):
            def forward(self, words, images):
                return words + 1
    """,
    "helpers.py": """
        BIAS, OTHER = 40, 50

        def get_bias():
            return BIAS
    """,
    "lazy.py": "FACTOR = 60",
}


@pytest.fixture
def compute_digest(tmp_path, monkeypatch):
    """A function that writes `FILES` with one replacement, and returns the digest of their class."""
    monkeypatch.setattr("sys.path", [*sys.path])

    def compute(old="", new="", directory=tmp_path):
        assert old in "".join(FILES.values())
        directory.mkdir(exist_ok=True)
        for name, text in FILES.items():
            (directory / name).write_text(dedent(text.replace(old, new)))
        code = create_custom_recipe(f"{directory}/mine.py:Mine").code
        assert not code.opaque_values
        return code.digest

    return compute


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("create_class(8)", "create_class(9)"),
        ("words + 1", "words - 1"),
        ("return BIAS", "return -BIAS"),
        ("= 40,", "= 41,"),
        ("FACTOR = 60", "FACTOR = 61"),
        ("temperature = 1.5", "temperature = 2.5"),
        ("dropout=0.1", "dropout=0.2"),
        ('["depth"] = 2', '["depth"] = 3'),
        ('{"a", "b"}', '{"a", "c"}'),
        ("torch.ones", "torch.zeros"),
        ("np.zeros", "np.ones"),
        ("width=5", "width=6"),
        ('SCALES["half"]', 'SCALES["double"]'),
        ("ReLU as", "GELU as"),
        ("return 10", "return 11"),
        ("return 20", "return 21"),
        ("return 30", "return 31"),
    ],
)
def test_digest_changes_with_what_determines_the_model(compute_digest, old, new):
    assert compute_digest() != compute_digest(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return words + 1", "# A comment.\n                return (words\n                        + 1)"),
        ("The docstring.", "Another docstring."),
        ("40, 50", "40, 51"),
        ('"cpu", 1', '"cuda", 2'),
        ('{"a", "b"}', '{"b", "a"}'),
    ],
)
def test_digest_ignores_comments_devices_and_unused_values(compute_digest, old, new):
    assert compute_digest() == compute_digest(old, new)


def test_digest_is_independent_of_directory_and_uses_its_own_siblings(compute_digest, tmp_path):
    expected = compute_digest()
    assert compute_digest("words + 1", "words + 2", tmp_path / "edited") != expected
    assert compute_digest(directory=tmp_path / "copy") == expected


def test_digest_covers_environment_variables_except_the_rank(compute_digest, monkeypatch):
    expected = compute_digest()
    monkeypatch.setenv("RANK", "1")
    assert compute_digest() == expected
    monkeypatch.setenv("MINE_WIDTH", "7")
    assert compute_digest() != expected


CELL = """
from torch import nn
SIZE = 8
class Mine(nn.Module):
    def __init__(self, vocabulary, image_size):
        self.layer = nn.Linear(SIZE, SIZE + 1)
"""


@pytest.mark.parametrize("has_source", [True, False])
def test_digest_covers_class_without_file(monkeypatch, has_source):
    def compute_digest(source):
        filename, notebook = f"<cell-{uuid.uuid4()}>", ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", notebook)
        if has_source:  # as in IPython
            monkeypatch.setitem(linecache.cache, filename, (len(source), None, source.splitlines(True), filename))
        exec(compile(source, filename, "exec"), vars(notebook))
        return create_custom_recipe(notebook.Mine).code.digest

    assert compute_digest(CELL) == compute_digest(f"# A comment.{CELL}")
    assert len({compute_digest(text) for text in (CELL, CELL.replace("+", "-"), CELL.replace("8", "9"))}) == 3


def test_source_digest_is_recorded_only_while_the_source_determines_the_class(tmp_path):
    (path := tmp_path / "mine.py").write_text(CELL)
    recipe = create_custom_recipe(f"{path}:Mine")
    assert recipe.code.digest == recipe.code.source_digest
    digests = {recipe.code.digest}
    sys.modules[recipe.network_class.__module__].SIZE = 9
    digests.add(create_custom_recipe(recipe.network_class).code.digest)
    recipe.network_class.dropout = 0.5
    digests.add(create_custom_recipe(recipe.network_class).code.digest)
    assert len(digests) == 3


def test_class_in_memory_does_not_get_digest_of_its_edited_file(tmp_path):
    (path := tmp_path / "mine.py").write_text(CELL)
    original = create_custom_recipe(f"{path}:Mine").network_class
    path.write_text(CELL.replace("+ 1", "* 100"))
    assert create_custom_recipe(original).code.digest != create_custom_recipe(f"{path}:Mine").code.digest


def test_unhashable_values_and_dynamic_lookups_are_reported():
    lock, cycle = threading.Lock(), []
    cycle.append(cycle)

    class Mine(nn.Module):
        def __init__(self, vocabulary, image_size):
            self.values = lock, cycle, globals()["nn"]

    assert sorted(create_custom_recipe(Mine).code.opaque_values) == ["globals()", "lock (a lock)"]
