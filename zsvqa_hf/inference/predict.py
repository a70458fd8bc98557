"""Predicting the answers of a split with an inference backend."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from zsvqa_hf.dataset.image_files import index_images, list_image_files
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.backends import create_backend
from zsvqa_hf.inference.contamination import check_contamination
from zsvqa_hf.inference.output import JobOutput, read_stored_job
from zsvqa_hf.inference.requests import Requests
from zsvqa_hf.io.digests import hash_files_together
from zsvqa_hf.io.files import to_path
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.runtime.ranks import is_main_process
from zsvqa_hf.scoring import Sample
from zsvqa_hf.scoring.predictions import check_output
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.inference import PredictSpec
from zsvqa_hf.vlm.prompting import DEFAULT_PROMPT, derive_prompt

logger = logging.getLogger(__name__)

_QUESTION_COLUMNS = ["question", "question_words"]


@accept_fields(PredictSpec)
def predict(spec: PredictSpec) -> Path:
    """Write a model's answers to the questions of a split.

    The model is a trained run, a `transformers` image-text-to-text model or a PEFT adapter. With `server`, it is the
    name of a model on that server. An interrupted job resumes, and a finished job does nothing. Under
    `accelerate launch`, every process makes the same call.

    Args:
        spec: The caller passes the fields of `PredictSpec` as arguments.

    Returns:
        The path of the predictions file.

    Raises:
        ZsvqaError: An option does not apply to the model, the run was trained on these questions under another config,
            an image is unusable, or `output` belongs to a different job.
    """
    prepared, path = Prepared.open(spec.data), to_path(spec.output)
    backend = create_backend(spec)
    trained_on = backend.run.config if backend.run else None
    if not (config := spec.config or trained_on):
        raise ZsvqaError(f"Say which `config=` to run {spec.model} on. Choose from {', '.join(prepared.configs)}.")
    split = spec.split or prepared.get_reported_split(config)
    sample = spec.sample if spec.per_type is None else Sample(spec.per_type, spec.seed)
    rows = prepared.read(config, split, ["question_id", "image_id", "question_type", *_QUESTION_COLUMNS])
    if sample:
        rows = rows.take(sample.rows(rows["question_id"], rows["question_type"]))

    with backend.open_process_group() as processes:
        processes.run_on_main_rank(check_output, path)
        if backend.run is None and spec.prompt is None:
            backend.set_default_prompt(processes.run_on_main_rank(_select_default_prompt, prepared, config, path))
        settings = backend.get_settings()
        notes = check_contamination(backend, prepared, rows, config, split)
        if spec.no_images:
            settings["no_images"] = True
            notes.append(f"{backend.name} answered without the images, as a blind baseline.")
        requests = _build_requests(prepared, rows, with_images=backend.uses_images)
        job = {  # stored in the journal and in the metadata, so the keys are part of the file format
            "rows": f"{config}/{split}@{prepared.get_config(config).fingerprint}",
            "sample": sample and [sample.per_type, sample.seed],
            "pictures": hash_files_together(requests.image_paths) if backend.uses_images else None,
            **settings,
        }
        if any(other_job != job for other_job in processes.gather(job)):
            raise ZsvqaError("The processes have different rows, images or weights. Use the same on every machine.")

        with JobOutput(
            path,
            job,
            allow_server_change=spec.allow_server_change,
            prepared=prepared,
            config=config,
            split=split,
            sample=sample,
            model=f"{backend.name} (no images)" if spec.no_images else backend.name,
            matching=backend.matching,
            trained_on=trained_on,
        ) as output:
            if (completed_rows := processes.run_on_main_rank(output.start)) is None:
                return path
            if "prompt" in settings and spec.prompt is None and is_main_process():
                logger.info("Prompt: %r", settings["prompt"])
            if completed_rows and is_main_process():
                logger.info("Resuming after %s of %s questions.", f"{len(completed_rows):,}", f"{len(rows):,}")
            with show_progress(
                label="Predicting", total=len(rows), initial=len(completed_rows), unit="question"
            ) as bar:
                for completions in backend.generate(replace(requests, completed_rows=completed_rows)):
                    processes.run_on_main_rank(output.append, completions)
                    bar.update(len(completions))
            processes.run_on_main_rank(output.finish, rows["question_id"], [*notes, *backend.list_notes()])
    return path


def _select_default_prompt(prepared: Prepared, config: str, output: Path) -> str:
    """Derive the prompt from the training answers, unless `output` has a job with the default of release 0.2.0."""
    if read_stored_job(output).get("prompt") == DEFAULT_PROMPT:
        return DEFAULT_PROMPT
    return derive_prompt(prepared.read(config, "train", ["answer"])["answer"].to_pylist())


def _build_requests(prepared: Prepared, rows: pa.Table, *, with_images: bool) -> Requests:
    questions = rows.select(_QUESTION_COLUMNS)
    if not with_images:
        return Requests(questions, [], np.zeros(len(rows), np.int64))
    image_ids, image_paths = list_image_files(prepared, [rows])
    return Requests(questions, image_paths, index_images(rows, image_ids))
