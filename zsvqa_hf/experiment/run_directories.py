"""The `runs/` directory of an experiment. Runs are identified by their `run.json`, not by their paths."""

import logging
from collections.abc import Mapping
from pathlib import Path

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.models import MODELS
from zsvqa_hf.runs import RECORD_NAME, Run, RunRecord, RunSpec, read_record

logger = logging.getLogger(__name__)


def find_runs(runs_root: Path) -> dict[Path, RunRecord]:
    """Return the record of every finished or unfinished run, by directory."""
    return {path.parent: read_record(path.parent) for path in sorted(runs_root.glob(f"*/*/{RECORD_NAME}"))}


def locate_run(runs_root: Path, spec: RunSpec, model_name: str, existing: Mapping[Path, RunRecord]) -> Path:
    """Return the directory that contains the run of `spec`, or in which to train it.

    Args:
        runs_root: The experiment's `runs/` directory.
        spec: The requested run.
        model_name: The model's part of the directory name.
        existing: The result of `find_runs`.
    """
    default = runs_root / spec.get_directory(model_name)
    matches = [directory for directory, record in existing.items() if record.spec.fingerprint == spec.fingerprint]
    if matches:
        return default if default in matches else matches[0]
    # A run with fewer epochs continues where it is. In stored experiments, the unsuffixed name may belong to any seed.
    suffixed, unsuffixed = (default.with_name(name) for name in (f"{model_name}-seed{spec.seed}", model_name))
    for directory in (suffixed, unsuffixed):
        if directory in existing and existing[directory].spec.seed == spec.seed:
            return directory
    return suffixed if default in existing else default


def list_reportable_runs(runs_root: Path, prepared: Prepared) -> list[Path]:
    """Return every finished run on the rows of `prepared`, with the built-in models first."""
    runs = []
    for directory, record in find_runs(runs_root).items():
        config = prepared.manifest.configs.get(record.spec.config)
        if not record.finished:
            logger.warning("%s has not finished, so the report excludes it.", directory)
        elif not config or config.fingerprint != record.data.fingerprint:
            logger.warning("%s was trained on other rows than %s, so the report excludes it.", directory, prepared.root)
        else:
            runs.append(Run(directory, record))
    order = {name: index for index, name in enumerate(MODELS)}
    return [run.root for run in sorted(runs, key=lambda run: (order.get(run.model, len(order)), run.root.name))]
