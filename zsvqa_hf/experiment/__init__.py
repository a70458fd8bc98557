"""`run`: the whole experiment, from a source to the report."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from zsvqa_hf.dataset.preparation import prepare
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError, format_count
from zsvqa_hf.experiment.execution import RunFailure, execute_runs, plan_runs
from zsvqa_hf.experiment.file import merge_experiment_file, warn_about_other_rows, write_experiment_file
from zsvqa_hf.experiment.plan import PlannedModel, plan_models, resolve_configs, resolve_fold_count, validate_configs
from zsvqa_hf.experiment.run_directories import list_reportable_runs
from zsvqa_hf.io.files import check_output_directory, lock_path
from zsvqa_hf.pages.page import check_page_path
from zsvqa_hf.report import write_report
from zsvqa_hf.runs import Run
from zsvqa_hf.runtime.collectives import gather_objects
from zsvqa_hf.runtime.ranks import get_process_count, is_main_process
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.dataset import ImageOptions, SourceSpec, SplitOptions
from zsvqa_hf.specs.training import ExperimentSpec

logger = logging.getLogger(__name__)


class Experiment(TypedDict):
    """The result of `run`.

    Attributes:
        data: The prepared dataset.
        runs: The finished runs that the call requested. The report also covers the other runs in the directory.
        report: The HTML page.
        tables: The directory of the report's tables.
        summary: The table that the command prints. It is empty in a process that did not write the report.
    """

    data: Path
    runs: list[Run]
    report: Path
    tables: Path
    summary: str


@accept_fields(ExperimentSpec)
def run(spec: ExperimentSpec) -> Experiment:
    """Prepare a source, train each model on each config with each seed, and write the report.

    Each model receives those of the training options that apply to it. Work that the output directory already contains
    is not repeated, and the report covers every finished run there. The directory defaults to `zsvqa-SOURCE`.

    Under `accelerate launch`, every process makes the same call and trains whole runs. Separate jobs with the same
    output directory cooperate likewise. A run that fails does not stop the others.

    Args:
        spec: The caller passes the fields of `ExperimentSpec` as arguments.

    Returns:
        The paths that were written, the runs and the summary.

    Raises:
        ZsvqaError: An input or option is invalid, existing runs depend on another split, or a run failed.
    """
    spec, expected_fingerprints = merge_experiment_file(spec)
    requested_configs, models = validate_configs(spec), plan_models(spec)
    root = spec.output_directory or _get_default_directory(spec.source)
    report, tables, runs_root = root / "report.html", root / "tables", root / "runs"
    check_page_path(report)
    check_output_directory(tables, "tables")

    spec = replace(spec, folds=resolve_fold_count(spec, requested_configs, root / "data"))
    prepared = _prepare_data(spec, models, root / "data", keep_split=any(runs_root.glob("*/*/*")))
    configs = resolve_configs(prepared, requested_configs)
    if is_main_process():
        warn_about_other_rows(prepared, expected_fingerprints)
        write_experiment_file(root, spec, models, configs, prepared)

    outcomes = execute_runs(prepared, plan_runs(prepared, models, configs, spec.training_seeds, runs_root), root)
    runs = [outcome for outcome in outcomes if isinstance(outcome, Run)]
    summary = ""
    if busy_count := outcomes.count(None):
        logger.info("Other jobs are training %s. The last job writes the report.", format_count(busy_count, "run"))
    elif runs and is_main_process():
        with lock_path(report):
            summary = write_report(prepared, list_reportable_runs(runs_root, prepared), report, tables=tables)
    if get_process_count() > 1:
        gather_objects(None)  # a rank that exited with an error now would make the launcher stop the report
    if failures := [f"\n  {outcome}" for outcome in outcomes if isinstance(outcome, RunFailure)]:
        remainder = f"\nThe others are in {report}." if summary else ""
        raise ZsvqaError(
            f"{len(failures)} of {format_count(len(outcomes), 'run')} failed:{''.join(failures)}{remainder}"
        )
    return Experiment(data=prepared.root, runs=runs, report=report, tables=tables, summary=summary)


def _get_default_directory(source: object) -> Path:
    name = Path(source).resolve().name.partition(".")[0] if isinstance(source, str | Path) else "dataset"
    return Path(f"zsvqa-{name}")


def _prepare_data(spec: ExperimentSpec, models: list[PlannedModel], directory: Path, *, keep_split: bool) -> Prepared:
    image_models = [model.directory_name for model in models if model.recipe.uses_images]
    options = spec.get_values(SourceSpec, SplitOptions, ImageOptions)
    if spec.is_built_in("tdiuc") and image_models and not spec.images:
        options["download_images"] = True
    # The first process or job to acquire the lock prepares the data for all.
    prepare(**options, out=directory, seed=spec.split_seed, keep_split=keep_split, wait=True)
    prepared = Prepared.open(directory)
    if image_models and not prepared.manifest.has_images:
        raise ZsvqaError(f"{image_models[0]} needs images, and {directory} has none. Pass them as `images='DIR'`.")
    return prepared
