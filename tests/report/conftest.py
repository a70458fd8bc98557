import csv
import json

import pytest
from support.latex import pdflatex  # noqa: F401

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.training.train import train


@pytest.fixture(scope="session")
def bow_runs(prepared, tmp_path_factory):
    """Real runs, by config."""
    directory = tmp_path_factory.mktemp("runs")
    configs = Prepared.open(prepared).configs
    return {config: train(prepared, config, "bow", directory / config, epochs=3).root for config in configs}


@pytest.fixture
def write_predictions_file(tmp_path):
    """Write predictions for a config's reported split. `answer` maps a row to its prediction."""

    def write(name, directory, config, answer):
        data = Prepared.open(directory)
        rows = data.read(config, data.get_reported_split(config)).to_pylist()
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps([{"question_id": r["question_id"], "answer": answer(r)} for r in rows]))
        return tmp_path / name

    return write


@pytest.fixture
def run_report(zsvqa, prepared, tmp_path):
    def run(*arguments, data=prepared):
        return zsvqa("report", data, *arguments, "--output", tmp_path / "page.html", "--tables", tmp_path / "tables")

    return run


@pytest.fixture
def read_table(tmp_path):
    def read(name):
        with (tmp_path / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            return {next(iter(row.values())): row for row in csv.DictReader(file)}

    return read


@pytest.fixture
def read_table_rows(tmp_path):
    """Read all rows of a saved table whose first column is not unique."""

    def read(name):
        with (tmp_path / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return read
