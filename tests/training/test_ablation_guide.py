"""The code blocks of docs/how-to/ablation.md, executed in order."""

import re
import shlex
import shutil
import subprocess

import pytest
from safetensors.numpy import load_file
from support import ROOT
from support.launching import start_process, wait_for_process

from zsvqa_hf.runs import Run

pytestmark = pytest.mark.slow


def test_guide_leads_from_class_to_latex_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/how-to/ablation.md").read_text()
    for name, code in re.findall(r'```\w+(?: title="(.+?)")?\n(.*?)```', page, re.DOTALL):
        if name:
            (tmp_path / name).write_text(code)
            continue
        # `start_process` adds this launcher itself, with a free port on the loopback interface.
        launcher, command = shlex.split(code)[:5], shlex.split(code)[5:]
        assert launcher == ["accelerate", "launch", "--multi_gpu", "--num_processes", "2"]
        wait_for_process(start_process(tmp_path, *command, processes=2))

    runs = [Run.open(directory) for directory in tmp_path.glob("ablation/runs/zero_shot/*")]
    sizes = {
        (run.label, run.record.spec.seed): load_file(run.root / "model.safetensors")["words.weight"].shape[1]
        for run in runs
    }
    assert sizes == {("Narrow", 0): 2, ("Narrow", 1): 2, ("Wide", 0): 64, ("Wide", 1): 64}
    (table_path,) = re.findall(r"\\input\{(.+)\}", page)
    table = (tmp_path / table_path).read_text("utf-8")
    assert "Narrow" in table and "Wide" in table
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], check=True, stdout=subprocess.DEVNULL)
