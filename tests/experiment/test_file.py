"""Experiment files: a user's, and the resolved one that every `run` writes."""

import shutil
import tomllib

import pytest
from support.launching import read_results

import zsvqa_hf

EXPERIMENT = """
source = "source"
configs = ["standard", "zero_shot"]
seeds = [1]
split_seed = 3
epochs = 1

[[models]]
name = "slow rate"
model = "bow"
learning_rate = 0.001

[[models]]
name = "two epochs"
model = "bow"
epochs = 2
"""


def read_runs(out):
    return {path.parent.relative_to(out): read_results(path.parent) for path in out.glob("runs/*/*/run.json")}


@pytest.mark.slow
def test_resolved_file_repeats_the_experiment_elsewhere(zsvqa, source, tmp_path, monkeypatch):
    (tmp_path / "ablation.toml").write_text("\ufeff" + EXPERIMENT, "utf-8")
    first = zsvqa_hf.run(experiment=tmp_path / "ablation.toml", output=tmp_path / "first")
    settings = [(run.label, run.record.spec.epochs, run.record.spec.learning_rate) for run in first["runs"][::2]]
    assert settings == [("slow rate", 1, 0.001), ("two epochs", 2, 0.01)]
    resolved = tomllib.loads((tmp_path / "first/experiment.toml").read_text("utf-8"))
    assert resolved["source"] == "../source" and resolved["record"]["versions"]["torch"]

    (elsewhere := tmp_path / "co-author/project").mkdir(parents=True)
    shutil.copy(tmp_path / "first/experiment.toml", elsewhere)
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "empty-cache"))
    result = zsvqa("run", "--experiment", "experiment.toml", "--output", "second")
    assert result.code == 0 and "differ" not in result.err
    assert len(runs := read_runs(elsewhere / "second")) == 4 and runs == read_runs(tmp_path / "first")


@pytest.mark.slow
def test_users_own_file_in_the_output_is_not_overwritten(source, tmp_path):
    text = f"source = '{source}'\nmodels = ['bow']\nconfigs = 'standard'\nepochs = 3\n"
    (tmp_path / "experiment.toml").write_text(text)
    [run] = zsvqa_hf.run(experiment=tmp_path / "experiment.toml", output=tmp_path, epochs=1)["runs"]
    assert run.record.spec.epochs == 1 and (tmp_path / "experiment.toml").read_text() == text
    assert tomllib.loads((tmp_path / "experiment.resolved.toml").read_text())["models"][0]["epochs"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source = demo", "line 1"),
        ("source = 'demo'\nepoch = 3", "Did you mean 'epochs'"),
        ("source = 'demo'\nepochs = 0", "above 0"),
        ("source = 'demo'\nfp32 = 'false'", "Write true or false"),
        ("source = 'demo'\n[[models]]\nname = 'a'", "no key 'model'"),
        ("source = 'demo'\n[[models]]\nmodel = 'bow'\nseeds = [1]", "no key 'seeds'"),
        ("epochs = 1", "No source"),
    ],
)
def test_invalid_file_is_rejected_with_its_path(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(zsvqa_hf.ZsvqaError, match=f"bad.toml.*{message}"):
        zsvqa_hf.run(experiment=tmp_path / "bad.toml", output=tmp_path / "out")


@pytest.mark.parametrize(
    ("names", "rates", "message"), [("aa", [0.1, 0.2], "have the name 'a'"), ("ab", [0.1, 0.1], "the same variant")]
)
def test_names_and_variants_correspond_one_to_one(tmp_path, names, rates, message):
    models = [zsvqa_hf.ModelSpec("bow", name=name, learning_rate=rate) for name, rate in zip(names, rates, strict=True)]
    with pytest.raises(zsvqa_hf.ZsvqaError, match=message):
        zsvqa_hf.run("demo", tmp_path / "out", models=models)
