"""Training an experiment's runs: in one process, over the ranks of a launcher, or over independent jobs.

A process trains whichever run it can lock, longest first. The operating system releases the locks of a killed job, so
the next job resumes its runs.
"""

import logging
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from accelerate import Accelerator, PartialState
from msgspec.structs import replace

from zsvqa_hf.dataset.image_files import list_image_files
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError, describe_cause
from zsvqa_hf.experiment.plan import PlannedModel
from zsvqa_hf.experiment.run_directories import find_runs, locate_run
from zsvqa_hf.io.digests import pin_digests
from zsvqa_hf.io.files import LockedError, lock_path
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import write_json
from zsvqa_hf.models import resolve_run_spec
from zsvqa_hf.runs import RECORD_NAME, Run, RunSpec
from zsvqa_hf.runtime.accelerator import detach_from_ranks, open_accelerator
from zsvqa_hf.runtime.collectives import gather_objects, is_distributed, run_on_all_ranks, run_on_main_rank
from zsvqa_hf.specs.training import ExecutionSpec, ModelOptions, TrainSpec
from zsvqa_hf.training.train import execute_run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedRun:
    model: PlannedModel
    spec: RunSpec
    directory: Path
    cost: float  # proportional to the training time, roughly; 0 if the run was finished when it was planned
    planned_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class RunFailure:
    directory: Path
    cause: str

    def __str__(self) -> str:
        return f"{self.directory}: {self.cause}"


Outcome = Run | RunFailure | None  # None while another job holds the run


def plan_runs(
    prepared: Prepared, models: list[PlannedModel], configs: list[str], seeds: list[int], runs_root: Path
) -> list[PlannedRun]:
    """Return a run for each seed, model and config, in that order."""
    existing, runs = find_runs(runs_root), []
    for seed in seeds:
        for model in models:
            for config in configs:
                row_count = prepared.get_config(config).rows["train"]
                spec = resolve_run_spec(model.spec, config, seed, row_count)
                if spec.model_type == "vlm":  # its stored spec includes derived defaults
                    recipe = model.recipe(spec)
                    recipe.resolve_defaults(prepared, model.spec, [record.spec for record in existing.values()])
                    spec = recipe.spec
                directory = locate_run(runs_root, spec, model.directory_name, existing)
                record = existing.get(directory)
                is_finished = record and record.finished and record.spec.fingerprint == spec.fingerprint
                cost = 0 if is_finished else row_count * spec.epochs * model.recipe.relative_cost
                runs.append(PlannedRun(model, spec, directory, cost))
    return runs


def execute_runs(prepared: Prepared, runs: list[PlannedRun], root: Path) -> list[Outcome]:
    """Train the runs of the experiment in `root`, and return the outcome of each. Every rank makes this call."""
    uses_images = any(run.model.recipe.uses_images for run in runs)
    # Every run sees the images as they are now. Encoding verifies the digest of each file that it reads.
    image_paths = list(prepared.image_paths().values()) if uses_images else []
    with open_accelerator() as accelerator, pin_digests(image_paths):
        costs = run_on_main_rank(accelerator, lambda: [run.cost for run in runs])  # the ranks must agree on them
        pending = [run for run, cost in zip(runs, costs, strict=True) if cost]
        if len(pending) < len(runs) and accelerator.is_main_process:
            logger.info("%d of %d runs were already trained.", len(runs) - len(pending), len(runs))
        if accelerator.use_distributed and _needs_data_parallelism(pending, root, accelerator):
            return [_train_run(prepared, run) for run in runs]

        run_on_all_ranks(lambda: _encode_images(prepared, pending, accelerator))
        outcomes: list[Outcome] = [None] * len(runs)
        order = sorted(range(len(runs)), key=lambda index: -costs[index])
        while unclaimed := [index for index in order if outcomes[index] is None]:
            with ExitStack() as failed_locks:
                with detach_from_ranks():
                    claimed = _train_unlocked_runs(prepared, {i: runs[i] for i in unclaimed}, root, failed_locks)
                for results in gather_objects(claimed):
                    for index, outcome in results.items():
                        outcomes[index] = outcomes[index] or outcome
            if all(outcomes[index] is None for index in unclaimed):
                break
        return outcomes


def _needs_data_parallelism(pending: list[PlannedRun], root: Path, accelerator: Accelerator) -> bool:
    """Whether ranks would be idle although the models gain from sharing a run, or cannot all write to `root`."""
    if 0 < len(pending) < accelerator.num_processes and all(
        run.model.recipe.gains_from_data_parallelism for run in pending
    ):
        return True
    probe = root / run_on_main_rank(accelerator, lambda: f".zsvqa-probe-{uuid.uuid4().hex}")
    run_on_main_rank(accelerator, probe.touch)
    is_shared = all(gather_objects(probe.exists()))
    run_on_main_rank(accelerator, probe.unlink)
    if not is_shared and accelerator.is_main_process:
        logger.warning("Some machines do not share %s, so all processes train each run together.", root)
    return not is_shared


def _encode_images(prepared: Prepared, runs: list[PlannedRun], accelerator: Accelerator) -> None:
    """Fill the feature cache once for each encoder. Every process requests the same images, so they share the work."""
    configs = dict.fromkeys(run.spec.config for run in runs)
    runs_by_encoder = {(run.spec.image_encoder, run.spec.model_type): run for run in runs if run.spec.image_encoder}
    if not runs_by_encoder:
        return
    splits = [(config, split) for config in configs for split in prepared.get_config(config).rows]
    _, paths = list_image_files(prepared, [prepared.read(config, split, ["image_id"]) for config, split in splits])
    for run in runs_by_encoder.values():
        with suppress(ZsvqaError):  # the runs that need these features fail with the same error
            run.model.recipe(run.spec).encode_images(paths, accelerator.device, run.model.spec.gpu_decoding)


def _train_unlocked_runs(
    prepared: Prepared, runs: dict[int, PlannedRun], root: Path, failed_locks: ExitStack
) -> dict[int, Outcome]:
    """Train each run that no other process holds. A failed run stays locked, so that no other rank repeats it."""
    outcomes = {}
    for index, run in (bar := show_progress(runs.items(), label="Training", unit="run")):
        bar.set_postfix_str(f"{run.model.directory_name} on {run.spec.config}", refresh=False)
        lock_target = root / hash_json(run.directory.relative_to(root).as_posix())
        with ExitStack() as lock, suppress(LockedError):
            if run.cost:  # a finished run is only read
                lock.enter_context(lock_path(lock_target, wait=False))
            outcomes[index] = _train_run(prepared, run)
            if isinstance(outcomes[index], RunFailure):
                failed_locks.enter_context(lock.pop_all())
    return outcomes


def _train_run(prepared: Prepared, run: PlannedRun) -> Outcome:
    model = run.model.spec
    options = model.get_values(ModelOptions, ExecutionSpec)
    spec = TrainSpec(prepared, run.spec.config, model.model, run.directory, seed=run.spec.seed, **options)
    try:
        result = execute_run(spec, log_level=logging.DEBUG, planned_at=run.planned_at)
    except LockedError:
        return None
    except (ZsvqaError, OSError) as error:
        return RunFailure(run.directory, str(error))
    except Exception as error:
        if is_distributed():
            raise  # the other ranks are waiting in a collective
        logger.exception("%s failed.", run.directory)  # the traceback leads to the error in the user's class
        return RunFailure(run.directory, f"{type(error).__name__}: {describe_cause(error)}")
    if model.name and model.name != result.record.name:
        result = Run(result.root, replace(result.record, name=model.name))
        if PartialState().is_main_process:
            write_json(result.root / RECORD_NAME, result.record)
    return result
