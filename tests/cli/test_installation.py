"""The package installed outside the checkout. .ci/commands.py runs each command from the wheel."""

import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

USAGE_SCRIPT = """
import pathlib, sys
import evaluate, zsvqa_hf
for path in (zsvqa_hf.__file__, zsvqa_hf.METRIC_PATH, zsvqa_hf.DATASET_SCRIPT_PATH + "/tdiuc.py"):
    assert path.startswith(sys.argv[1]) and pathlib.Path(path).exists(), path
metric = evaluate.load(zsvqa_hf.METRIC_PATH)
assert metric.compute(predictions=["a", "b"], references=["a", "a"], question_types=["x", "y"])["accuracy"] == 50
"""


def install(requirement, site):
    options = ("--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site)
    subprocess.run([sys.executable, "-m", "pip", "install", requirement, *options], check=True)


def list_data_files(package):
    files = (path.relative_to(package) for path in package.rglob("*.*") if path.is_file())
    return {path for path in files if path.suffix != ".py" and "__pycache__" not in path.parts}


def test_install_includes_metric_script_and_data_files(tmp_path):
    install(ROOT, site := tmp_path / "site")
    assert list_data_files(ROOT / "zsvqa_hf") <= list_data_files(site / "zsvqa_hf")
    environment = {**os.environ, "PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    process = subprocess.run(
        [sys.executable, "-c", USAGE_SCRIPT, site], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_install_from_git_includes_bundled_files(tmp_path):
    install(f"git+{ROOT.as_uri()}", tmp_path)
    for path in ("__init__.py", "bundled/metrics/mean_per_type/mean_per_type.py", "bundled/dataset_script/tdiuc"):
        assert (tmp_path / "zsvqa_hf" / path).exists()
