"""The commands. Each calls the function of its name and prints the result; its imports are deferred until then."""

import logging
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import zsvqa_hf
from zsvqa_hf.cli.parsing import COMMANDS, format_flags, register_command
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.runtime.ranks import is_main_process
from zsvqa_hf.specs.base import Option, Spec
from zsvqa_hf.specs.dataset import AuditSpec, ExportSpec, PrepareSpec
from zsvqa_hf.specs.inference import AskSpec, PredictSpec
from zsvqa_hf.specs.profiling import ProfileSpec, ServeSpec
from zsvqa_hf.specs.scoring import CompareSpec, EffectSpec, ReportSpec, ScoreSpec
from zsvqa_hf.specs.training import ExperimentSpec, TrainSpec

__all__ = ["COMMANDS"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _JsonOutput(Spec):
    as_json: Annotated[bool, Option("Print JSON.", flags=("--json",))] = False


@dataclass(frozen=True)
class _ComparedModels(Spec):
    models: Annotated[
        Sequence[str], Option("Two runs or files, instead of `first=` and `second=`.", "A B", positional=True)
    ] = ()


@dataclass(frozen=True)
class _ProfiledSources(Spec):
    sources: Annotated[
        Sequence[str],
        Option("Text files, tables, SQuAD's or COCO's JSON, trees, or prepared datasets.", "FILE", positional=True),
    ]


def _print_text(text: str) -> None:
    sys.stdout.write(f"{format_flags(text)}\n")


def _print_json(value: Any) -> None:
    """Print UTF-8, whatever the terminal's encoding."""
    import msgspec

    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _limit_blas_threads() -> None:
    """Scoring multiplies small matrices, for which starting BLAS threads takes longer than they save."""
    if "numpy" not in sys.modules:  # otherwise the setting would reach only child processes
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@register_command("setup")
def run_setup() -> None:
    """Install spaCy's English model, which is not on PyPI."""
    from zsvqa_hf.text.install import install_default_model
    from zsvqa_hf.text.spacy_model import DEFAULT_MODEL

    install_default_model()
    _print_text(f"{DEFAULT_MODEL} is installed.")


@register_command("run", ExperimentSpec)
def run_experiment(**options: Any) -> None:
    """Prepare, train, score and report. An interrupted experiment resumes.

    Each model receives the training options that apply to it. OUT defaults to zsvqa-SOURCE. A list option takes all the
    values that follow it, so write SOURCE and OUT first.
    """
    experiment = zsvqa_hf.run(**options)
    if experiment["summary"]:
        _print_text(f"{experiment['summary']}\n\nReport: {experiment['report']}")


@register_command("prepare", PrepareSpec)
def run_prepare(**options: Any) -> None:
    """Build every config of a source, or attach images to a prepared dataset.

    A prepared SOURCE needs no OUT.
    """
    from zsvqa_hf.dataset.audit import read_recorded_audit
    from zsvqa_hf.dataset.audit_tables import build_summary_table, format_invariants
    from zsvqa_hf.sources import is_local

    directory = zsvqa_hf.prepare(**options)
    prepared = zsvqa_hf.Prepared.open(directory)
    audit_report = read_recorded_audit(prepared)
    _print_text(build_summary_table(audit_report).to_text())
    _print_text(format_invariants(audit_report, only_failed=True))
    if not audit_report["holds"]:
        sys.exit(1)
    if not prepared.manifest.has_images:
        name = shlex.quote(str(directory)) if is_local(str(directory)) else f"./{directory}"
        _print_text(f"No images are attached. To attach them: zsvqa prepare {name} --images DIR")


@register_command("audit", AuditSpec, _JsonOutput)
def run_audit(as_json: bool = False, **options: Any) -> None:
    """Check each config's invariants on the stored rows, and describe the splits."""
    from zsvqa_hf.dataset import audit_tables as tables

    audit_report = zsvqa_hf.audit(**options)
    if as_json:
        _print_json(audit_report)
    else:
        builders = tables.build_rare_words_table, tables.build_splits_table, tables.build_dropped_table
        for build_table in (*builders, tables.build_summary_table):
            _print_text(build_table(audit_report).to_text() + "\n")
        _print_text(tables.format_invariants(audit_report))
    sys.exit(0 if audit_report["holds"] else 1)


@register_command("export", ExportSpec)
def run_export(**options: Any) -> None:
    """Write a prepared dataset as a directory that can be uploaded to the Hub."""
    _print_text(f"Wrote {zsvqa_hf.export(**options)}. Check its licence before you upload it.")


@register_command("train", TrainSpec)
def run_train(**options: Any) -> None:
    """Train a model and score its best epoch.

    The defaults of the epochs, the batch size and the learning rate depend on the model and the size of the data.
    """
    from zsvqa_hf.scoring.display import format_result

    run = zsvqa_hf.train(**options)
    if is_main_process():
        epoch = f"epoch {run.record.best_epoch} of {len(run.record.curve)}"
        _print_text(f"{run.model} on {run.config}, {run.split} split, {epoch}\n\n{format_result(run.metrics())}")


@register_command("predict", PredictSpec)
def run_predict(**options: Any) -> None:
    """Answer a split's questions with a trained run, a VLM, an adapter or a server."""
    output = zsvqa_hf.predict(**options)
    if is_main_process():
        score_command = shlex.join(["zsvqa", "score", "--data", options["data"], "--pred_ann", str(output)])
        _print_text(f"The predictions are in {output}. Score them with\n  {score_command}")


@register_command("ask", AskSpec, _JsonOutput)
def run_ask(as_json: bool = False, **options: Any) -> None:
    """Ask a trained run about one image. Words that it never trained on are marked."""
    from zsvqa_hf.pages.terminal import escape_control_characters

    result = zsvqa_hf.ask(**options)
    if as_json:
        _print_json(asdict(result))
        return
    words = [f"{word}*" if word in result.unseen_words else word for word in result.words]
    _print_text(escape_control_characters(" ".join(words)) + "\n")
    for answer in result.answers:
        marker = "*" if answer.unseen else ""
        _print_text(f"{answer.probability:7.1%}  {escape_control_characters(answer.answer)}{marker}")
    if result.unseen_words or any(answer.unseen for answer in result.answers):
        _print_text("\n* never trained on: a word of no training question, or an answer of no training row")


@register_command("score", ScoreSpec, _JsonOutput)
def run_score(as_json: bool = False, **options: Any) -> None:
    """Score any model's predictions, with confidence intervals."""
    _limit_blas_threads()
    from zsvqa_hf.scoring.display import format_result

    result = zsvqa_hf.score(**options)
    _print_json(result) if as_json else _print_text(format_result(result))


@register_command("compare", _ComparedModels, CompareSpec, _JsonOutput)
def run_compare(
    as_json: bool = False,
    models: Sequence[str] = (),
    first: Sequence[str] = (),
    second: Sequence[str] = (),
    **options: Any,
) -> None:
    """Test whether two models differ."""
    if len(models) == 2 and not (first or second):
        first, second = models[:1], models[1:]
    elif models or not (first and second):
        raise ZsvqaError("Name two models as A B, or their seeds as --first A1 A2 A3 --second B1 B2 B3.")
    _limit_blas_threads()
    from zsvqa_hf.scoring.display import format_comparison

    comparison = zsvqa_hf.compare(first, second, **options)
    _print_json(comparison) if as_json else _print_text(format_comparison(comparison, first, second))


@register_command("effect", EffectSpec, _JsonOutput)
def run_effect(as_json: bool = False, **options: Any) -> None:
    """Measure the accuracy that a model loses on unseen words."""
    _limit_blas_threads()
    from zsvqa_hf.cost.display import format_effect

    effect = zsvqa_hf.effect(**options)
    _print_json(effect) if as_json else _print_text(format_effect(effect))


@register_command("report", ReportSpec)
def run_report(**options: Any) -> None:
    """Write the results as one HTML page."""
    summary = zsvqa_hf.write_report(**options)
    _print_text(f"{summary}\n\nReport: {options.get('output', ReportSpec.output)}")


@register_command("profile", _ProfiledSources, ProfileSpec, _JsonOutput)
def run_profile(sources: list[str], as_json: bool = False, **options: Any) -> None:
    """Compare the language of sets of questions or captions."""
    from zsvqa_hf.profiling.display import format_profiles, list_messages

    profiles = zsvqa_hf.profile(*sources, **options)
    if as_json:
        _print_json(profiles)
        for message in list_messages(profiles):
            logger.info(message)
    else:
        _print_text(format_profiles(profiles))
    if "output" in options:
        logger.info("Wrote %s.", options["output"])


@register_command("serve", ServeSpec)
def run_serve(**options: Any) -> None:
    """Start a server for `zsvqa profile`, on loopback only. Needs Java 17 and Maven."""
    from zsvqa_hf.profiling.servers import PORTS, build_server_command

    spec = ServeSpec(**options)
    port = PORTS[spec.server] if spec.port is None else spec.port
    java = build_server_command(spec.server, port, parser=spec.parser)
    logger.info("Starting. Pass --%s http://127.0.0.1:%s to `zsvqa profile`. Ctrl-C stops it.", spec.server, port)
    os.execv(java[0], java)
