"""`install_default_model` with the real uv, a local wheel, and a fake `spacy download` that calls uv as spaCy does."""

import shutil
import sys
import zipfile

import pytest

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.text import install

UV = shutil.which("uv")
pytestmark = pytest.mark.skipif(UV is None, reason="needs uv")


@pytest.fixture
def fake_download(tmp_path, monkeypatch):
    """A function that sets uv's options, which keep the test's own environment unchanged."""
    with zipfile.ZipFile(wheel := tmp_path / "tiny_model-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny_model/__init__.py", "")
        archive.writestr("tiny_model-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny_model\nVersion: 1\n")
        archive.writestr("tiny_model-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny_model-1.dist-info/RECORD", "")
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(install, "DEFAULT_MODEL", "tiny_model")
    monkeypatch.setenv("PATH", "")  # no micromamba
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "other_environment"))
    monkeypatch.chdir(tmp_path)

    def configure_download(*options):
        command = [UV, "pip", "install", "--offline", "--no-index", "--no-cache", *options, str(wheel)]
        (tmp_path / "site/spacy.py").write_text(
            f"import subprocess\nraise SystemExit(subprocess.call({command!r}, stderr=open('uv.log', 'w')))"
        )

    return configure_download


def test_uv_targets_running_interpreter_and_missing_model_is_an_error(fake_download, tmp_path):
    fake_download("--dry-run")
    with pytest.raises(ZsvqaError, match=r"cannot import tiny_model .*No module named"):
        install.install_default_model()
    assert f"environment at: {sys.prefix}\n" in (tmp_path / "uv.log").read_text()


def test_importable_model_is_accepted(fake_download, tmp_path):
    fake_download("--target", "site")
    install.install_default_model()
    assert (tmp_path / "site/tiny_model/__init__.py").is_file()


def test_failed_download_is_reported(fake_download):
    fake_download("--no-such-option")
    with pytest.raises(ZsvqaError, match=r"spacy download tiny_model` failed \(exit status 2\)"):
        install.install_default_model()
