"""The report on pairs and word folds: each model's cost, the tests between models, and the error analysis."""

import io
import json
import os
import re
import zlib
from xml.etree import ElementTree

import pytest
from support import run_cli_process
from support.corpora import make_rows, write_csv

import zsvqa_hf
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.report import summary_text
from zsvqa_hf.scoring import Sample
from zsvqa_hf.scoring.predictions import write_predictions

CONDITIONS = ("paired_seen", "paired_unseen")


@pytest.fixture
def write_model_files(prepared, write_predictions_file):
    """Write a model's files by condition. It fails on a seeded 20% of rows and, if `sensitive`, on unseen words."""

    def write(name, *, sensitive, seeds=(0, 1, 2), data=prepared):
        def write_answers(config, seed):
            def answer(row):
                has_unseen_word = sensitive and config == "paired_unseen" and row["held_out_words"]
                is_random_error = zlib.crc32(f"{row['question_id']} {config} {seed}".encode()) % 5 == 0
                return "wrong" if has_unseen_word or is_random_error else row["answer"]

            return write_predictions_file(f"{name}_{config}_seed{seed}.json", data, config, answer)

        return [[write_answers(config, seed) for seed in seeds] for config in CONDITIONS]

    return write


@pytest.mark.slow
def test_cost_tables_match_effect_and_compare_models(
    run_report, read_table, read_table_rows, prepared, write_model_files
):
    robust, sensitive = write_model_files("robust", sensitive=False), write_model_files("sensitive", sensitive=True)
    result = run_report(*(path for condition in (*robust, *sensitive) for path in condition))
    rows = {(row["model"], row["word in"]): row for row in read_table_rows("cost")}
    for name, (seen, unseen) in ("robust", robust), ("sensitive", sensitive):
        effect = zsvqa_hf.effect(data=prepared, seen=seen, unseen=unseen)
        for location in ("question", "answer", "control"):
            actual = [float(rows[name, location][key]) for key in ("seen", "unseen", "cost", "cost low", "cost high")]
            cost = effect[location]
            assert actual == pytest.approx([cost["seen"], cost["unseen"], cost["cost"], *cost["interval"]])
    test = read_table_rows("cost_tests")[0]
    assert (test["A"], test["B"], test["word in"]) == ("robust", "sensitive", "question")
    assert float(test["B - A"]) > 60 and float(test["B - A low"]) > 0
    assert read_table_rows("unseen_tests")[0]["better"] == "robust"
    full_text = summary_text(prepared, [path for condition in (*robust, *sensitive) for path in condition])
    assert "Accuracy on unseen words, between models" in full_text
    summary_row = next(line for line in result.out.splitlines() if line.startswith("sensitive")).split()
    assert f"{effect['question']['cost']:.1f}*" in summary_row
    assert "Means over 3 seeds" in " ".join(result.out.split())

    failures = read_table("breakdown_paired_unseen_test")
    assert float(failures["in the question"]["sensitive"]) == 0 < float(failures["in the question"]["robust std"])
    assert float(failures["none (control)"]["sensitive"]) > 70
    assert "sensitive" in {row["model"] for row in read_table_rows("cost_words")}


@pytest.mark.slow
def test_fold_charts_and_tables_fit_one_column(run_report, read_table_rows, write_predictions_file, pdflatex, tmp_path):
    data = zsvqa_hf.prepare(write_csv(tmp_path / "rows.csv", make_rows(1500)), tmp_path / "data", folds=6)
    files = [
        write_predictions_file(
            f"bow_resnet_{config}.json", data, config, lambda row: "wrong" if row["held_out_words"] else row["answer"]
        )
        for config in Prepared.open(data).list_family_configs("word_fold")
    ]
    assert run_report(*files, data=data).code == 0
    assert [read_table_rows("cost")[0][key] for key in ("model", "seen", "unseen")] == ["bow_resnet", "100.0", "0.0"]
    svg = ElementTree.parse(tmp_path / "tables/cost.svg").getroot()
    assert "bow_resnet" in " ".join(svg.itertext())
    assert "fill: #ffffff" in svg.find(".//{*}g/{*}path").get("style")  # its own background, for dark pages
    pdfs = {path.stem: path.read_bytes() for path in (tmp_path / "tables").glob("*.pdf")}
    assert len(pdfs) == (tmp_path / "page.html").read_text("utf-8").count('<figure class="chart">')
    assert all(b"/MediaBox [ 0 0 237.6 " in data for data in pdfs.values())

    tables = {path.stem: path.read_text("utf-8") for path in (tmp_path / "tables").glob("*.tex")}
    assert not any(re.search(r"\\caption\{Table", text) for text in tables.values())
    assert all(f"\\label{{tab:{name}}}" in text for name, text in tables.items())
    unshrunk = re.sub(r"\\resizebox.*", "{%", tables.pop("cost"))
    assert "Overfull" not in pdflatex(unshrunk)
    pdflatex("\\clearpage".join(tables.values()))


def test_summary_warns_of_nonzero_control_and_missing_condition(prepared, write_predictions_file, write_model_files):
    files = [
        write_predictions_file("m_seen.json", prepared, "paired_seen", lambda row: row["answer"]),
        write_predictions_file("m_unseen.json", prepared, "paired_unseen", lambda row: "wrong"),
        *write_model_files("incomplete", sensitive=False)[0],
    ]
    text = " ".join(summary_text(prepared, files).split())
    assert "The control is far from zero" in text and "There is no cost for incomplete" in text


@pytest.mark.slow
def test_sampled_model_is_compared_on_its_sample(
    run_report, read_table, read_table_rows, prepared, write_model_files, tmp_path
):
    data, sample = Prepared.open(prepared), Sample(8)
    rows = data.read("paired_seen", "test")
    rows = rows.take(sample.rows(rows["question_id"], rows["question_type"]))
    for condition in CONDITIONS:  # both were predicted on one config, so only `trained_on` distinguishes them
        record = {"config": "paired_seen", "split": "test", "model": "vlm", "sample": sample, "trained_on": condition}
        write_predictions(tmp_path / f"{condition}.json", rows["question_id"], rows["answer"], prepared=data, **record)
    others = [path for condition in write_model_files("sensitive", sensitive=True, seeds=[0]) for path in condition]
    assert run_report(*(tmp_path / f"{condition}.json" for condition in CONDITIONS), *others).code == 0
    assert [read_table_rows("cost")[0][key] for key in ("model", "cost")] == ["vlm (sample)", "0.0"]
    assert float(read_table_rows("cost_tests")[0]["B - A"]) > 40


@pytest.mark.slow
def test_soft_scores_render_as_partially_correct(run_report, read_table, prepared, write_predictions_file, tmp_path):
    rows = Prepared.open(prepared).read(
        "standard", "train+validation", ["question_id", "image_id", "question", "answer"]
    )
    records = [{**row, "answers": [row.pop("answer")] * 8 + ["perhaps"] * 2} for row in rows.to_pylist()]
    (tmp_path / "rows.json").write_text(
        json.dumps([{index: v for index, v in r.items() if index != "answer"} for r in records])
    )
    data = zsvqa_hf.prepare(tmp_path / "rows.json", tmp_path / "data")
    result = run_report(
        *(
            write_predictions_file(f"m_{condition}.json", data, condition, lambda row: "perhaps")
            for condition in CONDITIONS
        ),
        data=data,
    )
    assert float(read_table("cost")["m"]["unseen"]) == pytest.approx(60)
    assert "soft accuracy" in " ".join(result.out.split())
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count('<dd class="partial">perhaps <small>60%</small>') == page.count("perhaps&nbsp;×2") > 0


@pytest.mark.slow
def test_chinese_type_prints_in_cp1252_and_compiles(write_model_files, pdflatex, monkeypatch, tmp_path):
    rows = [row | {"question_type": row["question_type"].replace("color", "颜色")} for row in make_rows(1500)]
    data = zsvqa_hf.prepare(write_csv(tmp_path / "rows.csv", rows), tmp_path / "data")
    files = [
        path for condition in write_model_files("m", sensitive=True, seeds=[0, 1], data=data) for path in condition
    ]
    windows = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "cp1252"}
    process = run_cli_process("report", data, *files, "--tables", "tables", cwd=tmp_path, **windows)
    assert (process.returncode, process.stderr) == (0, "")
    assert re.search(r"\n-{20,}\nm +[\d.]+ ", process.stdout)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert re.search(r"\n\\u989c\\u8272 +[\d.]+ ± .*\n-{20,}\n", summary_text(data, files))
    pdflatex("\\clearpage".join(path.read_text("utf-8") for path in (tmp_path / "tables").glob("*.tex")))


@pytest.mark.slow
def test_sample_without_held_out_words_has_no_cost(run_report, prepared, tmp_path):
    data = Prepared.open(prepared)
    rows = data.read("paired_seen", "test")
    samples = (Sample(1, seed) for seed in range(1000))
    candidates = ((sample, rows.take(sample.rows(rows["question_id"], rows["question_type"]))) for sample in samples)
    sample, rows = next(
        (sample, sampled_rows)
        for sample, sampled_rows in candidates
        if not any(sampled_rows["held_out_words"].to_pylist())
    )
    for condition in CONDITIONS:
        record = {"config": condition, "split": "test", "model": "vlm", "sample": sample}
        write_predictions(tmp_path / f"{condition}.json", rows["question_id"], rows["answer"], prepared=data, **record)
    result = run_report(*(tmp_path / f"{condition}.json" for condition in CONDITIONS))
    assert result.code == 0 and "There is no cost for vlm" in result.out
