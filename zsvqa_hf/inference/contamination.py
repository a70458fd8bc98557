"""Detecting overlap between a model's training data and the rows that it predicts."""

import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.backends.base import InferenceBackend


def check_contamination(
    backend: InferenceBackend, prepared: Prepared, rows: pa.Table, config: str, split: str
) -> list[str]:
    """Return the notes on possible contamination that are stored with the predictions for `rows`.

    Raises:
        ZsvqaError: The model was trained on another config, whose train split contains some of `rows`.
    """
    name, run = backend.name, backend.run
    if run is None:
        return [f"What {name} was trained on is unknown. It may have seen these words, images and questions."]
    training_config = prepared.manifest.configs.get(run.config)
    if training_config is None or training_config.fingerprint != run.record.data.fingerprint:
        return [f"{name} was trained on other data, so it may have seen these questions or their words."]
    if config == run.config:
        return [f"{name} was trained on these rows."] if "train" in split.split("+") else []
    train_ids = prepared.read(run.config, "train", ["question_id"])["question_id"].combine_chunks()
    if overlap_count := pc.sum(pc.is_in(rows["question_id"], train_ids)).as_py():
        raise ZsvqaError(
            f"{run.root} was trained on {run.config}, whose train split contains {overlap_count:,} of these "
            f"{len(rows):,} questions of {config} {split}. Pass `config={run.config!r}`, or train on {config}."
        )
    return [f"{name} was trained on {run.config}, so it may have seen the held-out words of {config}."]
