"""Atomic writes."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from zsvqa_hf.io.files import create_directory_atomically, write_atomically
from zsvqa_hf.runtime.ranks import is_main_process


def test_write_atomically_names_path_and_keeps_old_content_on_full_disk(tmp_path):
    (path := tmp_path / "kept.json").write_text("old")
    with pytest.raises(OSError, match=r"No space left on device.*kept\.json"), write_atomically(path) as partial:
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_create_directory_atomically_removes_partial_output_of_killed_writer(tmp_path):
    (directory := tmp_path / "out").mkdir()
    code = (
        "import os, pathlib, sys; from zsvqa_hf.io.files import create_directory_atomically\n"
        "with create_directory_atomically(pathlib.Path(sys.argv[1])) as partial:\n"
        "    (partial / 'incomplete').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, directory]).returncode == -signal.SIGKILL
    with create_directory_atomically(directory) as partial:
        (partial / "complete").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["complete", "out"]


INCREMENT_SCRIPT = """
import pathlib, sys
from zsvqa_hf.io.files import LockedError, lock_path
path, count = pathlib.Path(sys.argv[1]), 0
while count < 200:
    try:
        with lock_path(path, wait=count % 50 == 0):
            path.write_text(str(int(path.read_text()) + 1))
        count += 1
    except LockedError:
        pass
"""


@pytest.mark.slow
def test_lock_path_excludes_contending_processes_and_leaves_no_lock_file(tmp_path):
    (path := tmp_path / "counter").write_text("0")
    processes = [subprocess.Popen([sys.executable, "-c", INCREMENT_SCRIPT, path]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert [file.read_text() for file in tmp_path.iterdir()] == ["800"]


@pytest.mark.parametrize(("world_size", "expected"), [("", True), ("1", True), ("2", False)])
def test_rank_is_ignored_in_a_single_process(monkeypatch, world_size, expected):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert is_main_process() is expected
