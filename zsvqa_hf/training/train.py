"""`train`: resolve a call into a `RunSpec`, and train it unless its directory already contains that run."""

import logging
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from accelerate.utils import release_memory

from zsvqa_hf.dataset.image_files import list_image_files
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.encoders.image_encoder import supports_gpu_decoding
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.digests import hash_files_together
from zsvqa_hf.io.files import to_path
from zsvqa_hf.models import open_recipe
from zsvqa_hf.models.recipe import Recipe
from zsvqa_hf.runs import RECORD_NAME, DataRecord, Run, RunRecord, RunSpec, read_record
from zsvqa_hf.runtime.accelerator import open_accelerator
from zsvqa_hf.runtime.collectives import gather_objects, run_on_main_rank
from zsvqa_hf.specs.base import accept_fields, to_list
from zsvqa_hf.specs.training import ExecutionSpec, TrainSpec
from zsvqa_hf.training.loop import Trainer
from zsvqa_hf.training.stored_run import StoredRun
from zsvqa_hf.version import __version__

logger = logging.getLogger(__name__)


@accept_fields(TrainSpec)
def train(spec: TrainSpec) -> Run:
    """Train a model on one config of a prepared dataset, and score its best epoch.

    An interrupted run resumes. A finished run is returned unchanged, unless it is given more epochs. Under
    `accelerate launch`, every process makes the same call.

    Args:
        spec: The caller passes the fields of `TrainSpec` as arguments.

    Returns:
        The finished run.

    Raises:
        ZsvqaError: An option is invalid for the model, or `output` contains a different run and `overwrite` is false.
    """
    return execute_run(spec, log_level=logging.INFO)


def execute_run(spec: TrainSpec, *, log_level: int, planned_at: float | None = None) -> Run:
    """Implement `train`.

    Args:
        spec: The run to train.
        log_level: The level of the line that announces the run.
        planned_at: The `time.time()` at which an experiment began. A run that was written since then comes from another
            of its processes, and is reused even if its class cannot be verified.
    """
    prepared, directory = Prepared.open(spec.data), to_path(spec.output)
    row_count = prepared.get_config(spec.config).rows["train"]
    recipe = open_recipe(spec.model_spec, spec.config, spec.seed, row_count, fp32=spec.fp32)
    execution = ExecutionSpec(**spec.get_values(ExecutionSpec))
    trackers = _validate_trackers(to_list(spec.log_with))

    with (
        open_accelerator(fp32=spec.fp32, log_with=trackers, logs=directory / "logs") as accelerator,
        ExitStack() as stack,
    ):
        if spec.gpu_decoding and not supports_gpu_decoding(accelerator.device):
            raise ZsvqaError(
                "`gpu_decoding=True` needs Linux, an NVIDIA GPU with a JPEG engine, and TorchCodec. Omit it."
            )
        stack.enter_context(recipe.execute_user_code())
        stored_specs = run_on_main_rank(accelerator, partial(_read_stored_specs, directory))
        recipe.resolve_defaults(prepared, spec.model_spec, stored_specs)
        record = _create_record(prepared, recipe, accelerator)
        inputs = record.data, recipe.get_fingerprints()
        if any(other != inputs for other in gather_objects(inputs)):
            raise ZsvqaError("The processes see different rows, images or encoders. Give every machine the same.")
        stored_run = StoredRun(directory, prepared, recipe, record, spec, planned_at)
        finished = run_on_main_rank(accelerator, partial(stored_run.lock_unless_finished, stack))
        if accelerator.is_main_process:
            devices = f"{accelerator.num_processes} × {accelerator.device.type}"
            status = "is already trained" if finished else f"trains for {recipe.spec.epochs} epochs on {devices}"
            logger.log(log_level, "%s on %s %s.", recipe.spec.model, spec.config, status)
        if finished:
            return Run(directory, finished)
        trainer = Trainer(prepared, recipe, record, directory, execution, accelerator)
        run_on_main_rank(accelerator, stored_run.remove_if_overwritten)  # only now, since the new model can be built
        settings = record.spec.to_dict().items()
        accelerator.init_trackers("zsvqa", {k: v if isinstance(v, int | float) else str(v) for k, v in settings})
        for tracker in accelerator.trackers:
            stack.callback(tracker.finish)
        record = trainer.train()
    network = weakref.ref(trainer.network)
    del recipe, accelerator, trainer, stored_run
    if network() is not None:  # a reference cycle would keep it alive while the next run loads its own model
        release_memory()
    return Run(directory, record)


def _read_stored_specs(directory: Path) -> list[RunSpec]:
    return [read_record(directory).spec] if (directory / RECORD_NAME).is_file() else []


def _validate_trackers(names: Sequence[str]) -> list[str] | None:
    installed = [str(tracker) for tracker in get_available_trackers()] if names else []
    if missing := [name for name in names if name not in installed]:
        raise ZsvqaError(
            f"Accelerate has no tracker {missing[0]!r} here. Install its package, or choose from those that are "
            f"installed: {', '.join(installed) or 'none'}."
        )
    return list(names) or None


def _create_record(prepared: Prepared, recipe: Recipe, accelerator: Accelerator) -> RunRecord:
    config, device, images_digest = recipe.spec.config, accelerator.device, None
    if recipe.uses_images:
        splits = [prepared.read(config, split, ["image_id"]) for split in prepared.get_config(config).rows]
        images_digest = hash_files_together(list_image_files(prepared, splits)[1])
    return RunRecord(
        spec=recipe.spec.strip_paths(),
        data=DataRecord(
            fingerprint=prepared.get_config(config).fingerprint,
            split=prepared.get_reported_split(config),
            language=prepared.manifest.language,
            images=images_digest,
        ),
        has_complete_code_digest=recipe.model_type == "custom",
        matching=recipe.matching,
        versions={"zsvqa-hf": __version__} | {name: version(name) for name in ("torch", "accelerate")},
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        precision=accelerator.mixed_precision if accelerator.native_amp else "fp32",
        processes=accelerator.num_processes,
    )
