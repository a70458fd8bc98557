import json
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_documented_trainer_example_trains_and_scores(data, tmp_path):
    section = (ROOT / "docs/how-to/trainer.md").read_text().split("## With `transformers.Trainer`")[1]
    code = section.split("```python")[1].split("```")[0].replace('"PREPARED"', repr(str(data.root)))
    code = f"import datasets; datasets.config.HF_DATASETS_CACHE = {str(tmp_path)!r}\n{code}"
    # Use a subprocess, because Trainer sets Accelerate's process-wide state.
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert 0 < float(process.stdout.splitlines()[-1]) < 100
    state = json.loads(next(tmp_path.glob("vilt/checkpoint-*/trainer_state.json")).read_text())
    epochs = [entry for entry in state["log_history"] if "eval_per_type" in entry]
    assert epochs[-1]["eval_loss"] < epochs[0]["eval_loss"]
    counts = [row["count"] for row in epochs[0]["eval_per_type"].values()]
    assert sum(counts) == data.get_config("zero_shot").rows["validation"]
