"""Helpers for all tests."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def get_shared_path(name):
    """Return a path under ../shared, or skip the test if it does not exist."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return path


def run_cli_process(*args, **options):
    """Run the command in a subprocess."""
    command = [sys.executable, "-m", "zsvqa_hf", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
