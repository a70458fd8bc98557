"""Installing spaCy's English model into the environment of the running interpreter."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.text.spacy_model import DEFAULT_MODEL


def install_default_model() -> None:
    """Install the model unless it is present: from conda-forge if micromamba is available, else by `spacy download`.

    Raises:
        ZsvqaError: The installation fails, or this interpreter cannot import the model afterwards.
    """
    is_installed = find_spec(DEFAULT_MODEL) or (shutil.which("micromamba") and _install_from_conda_forge())
    if not is_installed and (cause := _run_python("-m", "spacy", "download", DEFAULT_MODEL)):
        raise ZsvqaError(
            f"`python -m spacy download {DEFAULT_MODEL}` failed ({cause}). It needs github.com, and pip or uv. "
            "Without them, put micromamba on the PATH and run `zsvqa setup` again."
        )
    if cause := _run_python("-c", f"import {DEFAULT_MODEL}"):
        raise ZsvqaError(
            f"{sys.executable} cannot import {DEFAULT_MODEL} ({cause}). Uninstall any damaged copy, unset options "
            "such as PIP_TARGET that install into another directory, and run `zsvqa setup` again."
        )


def _run_python(*arguments: str) -> str | None:
    """Run this interpreter. Return None on success, and otherwise its last line of output."""
    # Without pip, spaCy calls `uv pip install`, which would otherwise choose $VIRTUAL_ENV or the nearest .venv.
    process = subprocess.run(
        [sys.executable, "-P", *arguments],
        env=os.environ | {"UV_PYTHON": sys.executable},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode == 0:
        return None
    output = process.stderr.strip() or process.stdout.strip() or f"exit status {process.returncode}"
    return output.splitlines()[-1]


def _install_from_conda_forge() -> bool:
    """Copy the package, which is pure data, from a temporary conda environment. Return whether that succeeded."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        prefix = Path(temporary_directory) / "model"
        create = ["micromamba", "create", "--yes", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        if subprocess.run([*create, "-p", prefix, f"spacy-model-{DEFAULT_MODEL}=3.8"], capture_output=True).returncode:
            return False
        package = next(prefix.rglob(f"{DEFAULT_MODEL}/__init__.py")).parent
        site_packages = Path(sysconfig.get_path("purelib"))
        # The package directory is last, so that the model is importable only once it is complete.
        for directory in (*package.parent.glob(f"{DEFAULT_MODEL}-*.dist-info"), package):
            partial = shutil.copytree(directory, site_packages / f".{directory.name}.partial", dirs_exist_ok=True)
            shutil.rmtree(site_packages / directory.name, ignore_errors=True)
            partial.rename(site_packages / directory.name)
    return True
