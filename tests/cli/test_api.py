"""The package's functions, and the commands that are derived from the same specs."""

import ast
import inspect
import re
import subprocess
import sys

import pytest
from support import ROOT

import zsvqa_hf
from zsvqa_hf.cli.commands import COMMANDS
from zsvqa_hf.cli.parsing import format_flags
from zsvqa_hf.models import MODELS

FUNCTIONS = {name: "write_report" if name == "report" else name for name in set(COMMANDS) - {"setup", "serve"}}


def get_parameters(name):
    return inspect.signature(getattr(zsvqa_hf, name)).parameters


def list_flags(command):
    return set(re.findall(r"--[\w-]+", COMMANDS[command].build_parser().format_usage()))


@pytest.mark.parametrize("command", sorted(FUNCTIONS))
def test_each_flag_is_a_documented_keyword(command):
    parameters = get_parameters(FUNCTIONS[command])
    assert not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    cli_only = {"as_json", "models"} if command == "compare" else {"as_json"}
    assert {field.name for field in COMMANDS[command].fields} - cli_only <= set(parameters)
    docstring = inspect.getdoc(getattr(zsvqa_hf, FUNCTIONS[command]))
    assert [name for name in parameters if not re.search(rf"^    \*?{name}: ", docstring, re.MULTILINE)] == []
    assert "\nReturns:\n" in docstring and "\nRaises:\n" in docstring


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_each_command_prints_its_help(zsvqa, command):
    result = zsvqa(command, "--help")
    assert result.code == 0 and result.out.startswith(f"usage: zsvqa {command}")


def test_run_accepts_every_option_of_train():
    assert list_flags("train") - list_flags("run") == {"--data", "--config", "--model"}


def test_help_names_every_built_in_model(zsvqa):
    assert set(MODELS) <= set(re.findall(r"\w+", zsvqa("train", "--help").out))


@pytest.mark.parametrize(
    ("name", "value"),
    [("epochs", 0), ("epochs", 1.5), ("batch_size", "8"), ("learning_rate", float("nan")), ("seed", -1)],
)
def test_spec_rejects_value_outside_bounds(name, value):
    with pytest.raises(zsvqa_hf.ZsvqaError, match=f"`{name}=` is"):
        zsvqa_hf.train("data", "standard", "bow", "run", **{name: value})


@pytest.mark.slow
def test_mypy_checks_names_keywords_and_types(tmp_path):
    api = pytest.importorskip("mypy.api")
    lines = [
        "import zsvqa_hf",
        *(f"zsvqa_hf.{name}" for name in [*dir(zsvqa_hf), "scoer"]),
        "zsvqa_hf.run('demo', 'out', learning_rate=0.1, seeds=[0, 1], skip_bad_images=True)['report'].suffix",
        "zsvqa_hf.run('demo', 'out', learning_rat=0.1)",
        "zsvqa_hf.train('data', 'standard', 'bow', 'run', epochs='3')",
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))
    report = api.run([str(tmp_path / "use.py"), "--follow-imports=silent", "--no-site-packages", "--config-file="])[0]
    assert re.findall(r'error: [^"]*"(\w+)"', report) == ["scoer", "learning_rat", "epochs"]


@pytest.mark.parametrize("arguments", [["-c", "import zsvqa_hf"], ["-m", "zsvqa_hf", "run", "--help"]])
def test_startup_imports_no_heavy_library(arguments):
    process = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "zsvqa_hf" in imported
    assert imported.isdisjoint({"torch", "spacy", "datasets", "numpy", "pyarrow"})


@pytest.fixture(scope="module")
def source_strings():
    """Every string literal with a space outside cli/, with its file's name."""
    return [
        (path.name, node.value)
        for path in sorted((ROOT / "zsvqa_hf").rglob("*.py"))
        if "cli" not in path.parts
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
    ]


def test_messages_contain_flags_only_in_complete_commands(source_strings):
    flags = [(name, text) for name, text in source_strings if re.search(r"(?<![\w`-])--[a-z]", text)]
    assert [(name, text) for name, text in flags if not re.search(r"zsvqa [a-z]+ |lmms-eval |hf upload", text)] == []


def test_every_keyword_in_a_message_is_a_parameter(source_strings):
    parameters = {name for function in [*FUNCTIONS.values(), "load"] for name in get_parameters(function)}
    keywords = {word for _, text in source_strings for word in re.findall(r"`([a-z_0-9]+)=", text)}
    assert keywords - parameters <= {"indent"}  # a parameter of an internal function


def test_format_flags_rewrites_keywords():
    message = "Pass `images=`, `skip_bad_images=True`, `thresholds='auto'`, `fp32=True` or `columns=`."
    assert format_flags(message) == "Pass --images, --skip-bad-images, --thresholds auto, --fp32 or --column."
    assert format_flags("Pass `cuda_graphs=False`.") == "Pass --no-cuda-graphs."


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("demo out --models bow,img x.py:Net", {"source": "demo", "out": "out", "models": ["bow", "img", "x.py:Net"]}),
        ("demo --seeds 0,1 2 --no-cuda-graphs", {"source": "demo", "seeds": [0, 1, 2], "cuda_graphs": False}),
        ("--train a b --output out", {"train": ["a", "b"], "output": "out"}),
        ("--images a demo --images b", {"source": "demo", "images": ["a", "b"]}),
        (
            "demo --column answer=1 --learning-rate 1e-3",
            {"source": "demo", "columns": {"answer": "1"}, "learning_rate": 1e-3},
        ),
        ("--processor-option a=False --processor-option b=x", {"processor_options": {"a": False, "b": "x"}}),
    ],
)
def test_flags_are_parsed_by_field_type(arguments, expected):
    assert vars(COMMANDS["run"].build_parser().parse_intermixed_args(arguments.split())) == expected
