"""The training loop of every model, from a prepared config to a finished run directory.

Only the main process accesses the directory, so other machines need not mount it. Each file is replaced atomically,
and `RunRecord.finished` is set last.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from zsvqa_hf import runs
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.columns import Column
from zsvqa_hf.io.ids import normalize_ids
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import write_json
from zsvqa_hf.models.examples import make_examples
from zsvqa_hf.models.recipe import Answers, Recipe
from zsvqa_hf.models.trained import predict_distributed
from zsvqa_hf.runs import EncoderRecord, Epoch, RunRecord
from zsvqa_hf.runtime.collectives import gather_objects, run_on_all_ranks, run_on_main_rank
from zsvqa_hf.runtime.devices import disable_tf32
from zsvqa_hf.scoring import score
from zsvqa_hf.scoring.predictions import Predictions, write_prediction_file
from zsvqa_hf.scoring.references import References
from zsvqa_hf.specs.training import ExecutionSpec
from zsvqa_hf.splits import CONFIGS
from zsvqa_hf.training.checkpoint import TrainingState, save_tensors
from zsvqa_hf.training.cuda_graphs import GraphedStep
from zsvqa_hf.training.data import read_training_splits
from zsvqa_hf.training.steps import Step

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10


class Trainer:
    """Trains one run. Every process constructs it and calls `train`.

    Args:
        prepared: The dataset.
        recipe: The model's recipe, which contains the `RunSpec`.
        record: The run's record, which training completes.
        directory: The run directory, which the caller has locked.
        execution: The options that do not change the trained model.
        accelerator: The job's accelerator.

    Raises:
        ZsvqaError: The config has too few rows, or the model does not support an option of `execution`.
    """

    def __init__(
        self,
        prepared: Prepared,
        recipe: Recipe,
        record: RunRecord,
        directory: Path,
        execution: ExecutionSpec,
        accelerator: Accelerator,
    ) -> None:
        self.prepared, self.recipe, self.record = prepared, recipe, record
        self.directory, self.execution, self.accelerator = directory, execution, accelerator
        self.spec = recipe.spec
        self.run_name = f"{self.spec.model} on {self.spec.config}"

        self.splits = read_training_splits(prepared, self.spec.config, recipe.train_columns)
        run_on_all_ranks(self._encode_splits)  # slow on a machine with an empty cache, for which the other ranks wait
        if fingerprint := recipe.get_fingerprints().get("image_encoder"):
            record.encoder = EncoderRecord(fingerprint=fingerprint, shape=self.image_features.shape)

        torch.manual_seed(self.spec.random_seed)
        self.network = recipe.build(record.encoder.shape if record.encoder else None).to(accelerator.device)
        recipe.initialize(self.network, self.train_examples)
        record.frozen_models = recipe.get_fingerprints()  # a user's class has now read its inputs
        record.frozen_models.pop("image_encoder", None)
        if execution.gradient_checkpointing and not recipe.enable_gradient_checkpointing(self.network):
            raise ZsvqaError(f"`gradient_checkpointing=True` does not apply to {self.spec.model}. Omit it.")
        self.step = Step(self.network, recipe, self.train_examples, accelerator, execution.gradient_accumulation)
        self.state = TrainingState(recipe, self.network, self.step.optimizer)
        self._saved_at = self._logged_at = time.monotonic()

    def train(self) -> RunRecord:
        """Train from the directory's checkpoint, or from the start, and write the best epoch's results.

        Returns:
            The record of the finished run.

        Raises:
            ZsvqaError: The checkpoint is damaged, or the loss diverged.
        """
        self._restore_checkpoint()
        step = GraphedStep(self.step) if self._should_use_cuda_graphs() else self.step
        progress, best_dev_predictions = self.state.progress, None

        with disable_tf32() if self.execution.fp32 else nullcontext():
            while progress.epoch <= self.spec.epochs:
                for _ in train_epoch(self.state, step):
                    run_on_main_rank(self.accelerator, self._save_checkpoint_if_due)

                dev_predictions = predict_distributed(self.recipe, self.network, self.dev_examples, self.accelerator)
                epoch = self._score_epoch(dev_predictions)
                is_best = all(epoch.arithmetic_mpt > earlier.arithmetic_mpt + 1e-9 for earlier in progress.curve)
                if is_best or not CONFIGS[self.spec.config].selects_best_epoch:
                    progress.best_epoch, self.state.best_weights = epoch.epoch, None
                    best_dev_predictions = dev_predictions
                progress.finish_epoch(epoch)
                self._log_epoch(epoch)
                run_on_main_rank(self.accelerator, self._save_checkpoint_if_due)

        return self._finish_run(best_dev_predictions)

    def _encode_splits(self) -> None:
        self.recipe.read_dataset(self.prepared)
        self.recipe.prepare(self.splits.train)
        examples, self.image_features = make_examples(
            self.recipe, self.prepared, self.splits, self.accelerator.device, self.execution.gpu_decoding
        )
        train_examples, self.dev_examples, self.reported_examples = examples
        self.train_examples = self.recipe.add_training_targets(train_examples, self.splits.train)

    def _should_use_cuda_graphs(self) -> bool:
        saves_memory = self.execution.gradient_accumulation > 1 or self.execution.gradient_checkpointing
        is_supported = (
            self.accelerator.device.type == "cuda"
            and not self.accelerator.use_distributed
            and self.accelerator.scaler is None
            and self.recipe.supports_cuda_graphs
            and not (saves_memory and self.recipe.builds_batches_on_host)
            and getattr(self.image_features, "is_resident", True)
        )
        if self.execution.cuda_graphs and not is_supported:
            raise ZsvqaError(
                "`cuda_graphs=True` needs one process on an NVIDIA GPU in bf16 or fp32, and a built-in model whose "
                "image features fit in its memory or a VLM without gradient accumulation or checkpointing. Omit it."
            )
        return is_supported and self.execution.cuda_graphs is not False

    def _score_epoch(self, predictions: Answers) -> Epoch:
        dev, progress = self.splits.dev, self.state.progress
        references = dev[self.prepared.reference_column]
        result = score(
            predictions.texts,
            references,
            dev["question_type"],
            matching=self.recipe.matching,
            reference_type=self.prepared.reference_type,  # the dev rows alone might suggest another
        )
        return Epoch(
            epoch=progress.epoch,
            loss=progress.loss_sum / len(self.splits.train),
            accuracy=result["accuracy"],
            arithmetic_mpt=result["arithmetic_mpt"],
            loss_terms={name: total / len(self.splits.train) for name, total in progress.term_sums.items()},
        )

    def _log_epoch(self, epoch: Epoch) -> None:
        metrics = {"loss": epoch.loss, "accuracy": epoch.accuracy, "arithmetic_mpt": epoch.arithmetic_mpt}
        terms = {f"loss/{name}": value for name, value in epoch.loss_terms.items()}
        self.accelerator.log(metrics | terms, step=epoch.epoch)
        if self.accelerator.is_main_process and time.monotonic() - self._logged_at >= _LOG_INTERVAL_SECONDS:
            message = "%s, epoch %d of %d: loss %.3f, accuracy %.1f, A-MPT %.1f"
            logger.info(message, self.run_name, epoch.epoch, self.spec.epochs, *metrics.values())
            self._logged_at = time.monotonic()

    def _restore_checkpoint(self) -> None:
        if contents := run_on_main_rank(self.accelerator, self._read_checkpoint):
            self.state.restore(*contents, self.directory / runs.CHECKPOINT_NAME)
            if self.accelerator.is_main_process:
                logger.info("%s: resuming in epoch %d.", self.run_name, self.state.progress.epoch)
        if self.state.progress.best_in_model_file:  # that file will be replaced
            run_on_main_rank(self.accelerator, self._save_checkpoint)

    def _read_checkpoint(self) -> tuple[bytes, bytes | None] | None:
        """Return the checkpoint and the model file. A checkpoint without a record is ignored: its run is unknown."""
        checkpoint, model = self.directory / runs.CHECKPOINT_NAME, self.directory / runs.WEIGHTS_NAME
        if not (checkpoint.exists() and (self.directory / runs.RECORD_NAME).exists()):
            return None
        return checkpoint.read_bytes(), model.read_bytes() if model.exists() else None

    def _save_checkpoint_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= self.execution.checkpoint_seconds:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        self._write_record()
        self.state.save(self.directory)
        self._saved_at = time.monotonic()

    def _write_record(self) -> None:
        if not (self.directory / runs.RECORD_NAME).exists():  # an orphaned checkpoint may belong to another run
            (self.directory / runs.CHECKPOINT_NAME).unlink(missing_ok=True)
        self.record.curve, self.record.best_epoch = self.state.progress.curve, self.state.progress.best_epoch
        write_json(self.directory / runs.RECORD_NAME, self.record)

    def _finish_run(self, dev_predictions: Answers | None) -> RunRecord:
        """Predict with the best epoch and write the run. `dev_predictions` is None if it preceded a resume."""
        recipe, network, accelerator = self.recipe, self.network, self.accelerator
        last_weights = None
        if self.state.best_weights is not None:
            last_weights = self.state.copy_weights()
            recipe.load_weights(network, self.state.best_weights)
        predictions = {
            self.record.data.split: predict_distributed(recipe, network, self.reported_examples, accelerator)
        }
        if "validation" not in predictions:
            predictions["validation"] = dev_predictions or predict_distributed(
                recipe, network, self.dev_examples, accelerator
            )
        return run_on_main_rank(accelerator, partial(self._write_run, predictions, last_weights))

    def _write_run(self, predictions: dict[str, Answers], last_weights: dict[str, Tensor] | None) -> RunRecord:
        self._write_record()
        save_tensors(self.directory / runs.WEIGHTS_NAME, self.recipe.get_weights(self.network))
        self.recipe.save(self.directory, self.network)
        if last_weights:
            self.recipe.load_weights(self.network, last_weights)
        self.state.save(self.directory, best_in_model_file=True)
        self._write_results(predictions)
        self.record.finished = True
        self._write_record()
        return self.record

    def _write_results(self, predictions: dict[str, Answers]) -> None:
        """Write each split's predictions, and the metrics of the reported split."""
        reported = self.record.data.split
        for split, answers in predictions.items():
            rows = self.splits.reported if split == reported else self.splits.dev
            name = runs.PREDICTIONS_NAME if split == reported else runs.VALIDATION_PREDICTIONS_NAME
            write_prediction_file(self.directory / name, rows["question_id"].to_pylist(), answers.texts)
            self.record.truncated_counts[split] = answers.truncated_count
            self.record.capped_answer_counts[split] = self.recipe.count_capped_answers(self.splits.train, rows)
        ids, texts = normalize_ids(self.splits.reported["question_id"]), Column.from_values(predictions[reported].texts)
        scored = Predictions(str(self.directory), ids, texts, warnings=self.record.list_warnings(reported))
        references = References.from_split(self.prepared, self.spec.config, reported)
        result = scored.align(references, matching=self.recipe.matching).build_result()
        write_json(self.directory / runs.METRICS_NAME, result)


def train_epoch(state: TrainingState, step: Step | GraphedStep) -> Iterator[None]:
    """Run the remaining steps of the current epoch, and yield whenever `state` can be checkpointed.

    The random number generators are reseeded after each yield, so a checkpoint need not store their state.
    """
    recipe, progress, accelerator, lengths = state.recipe, state.progress, step.accelerator, step.examples.lengths
    spec, epoch, batch_size = recipe.spec, progress.epoch, recipe.spec.batch_size
    seed, step_count = spec.random_seed, math.ceil(len(lengths) / batch_size)
    order = recipe.shuffle_rows(step.examples, np.random.default_rng([seed, epoch]))
    rows = torch.from_numpy(order).to("cpu" if recipe.builds_batches_on_host else accelerator.device)
    widths = np.maximum.reduceat(lengths[order], np.arange(0, len(order), batch_size)).clip(min=1).tolist()

    state.snapshot_best_weights()
    state.network.train()
    with show_progress(label=f"Epoch {epoch} of {spec.epochs}", total=step_count, initial=progress.step) as bar:
        while progress.step < step_count:
            seeds = np.random.SeedSequence((seed, epoch, progress.step, accelerator.process_index))
            torch.manual_seed(int(seeds.generate_state(1)[0]))
            end = min(progress.step + recipe.steps_between_saves, step_count)
            for index in range(progress.step, end):
                step.set_learning_rate(recipe.get_learning_rate_factor((epoch - 1) * step_count + index, step_count))
                step(rows[index * batch_size : (index + 1) * batch_size], widths[index])
                bar.update()
            progress.step = end
            progress.loss_sum += accelerator.reduce(step.loss_sum, "sum").item()
            step.loss_sum.zero_()
            if step.term_sums:
                for term_sums in gather_objects({name: total.item() for name, total in step.term_sums.items()}):
                    for name, total in term_sums.items():
                        progress.term_sums[name] = progress.term_sums.get(name, 0) + total
                step.term_sums.clear()
            if not math.isfinite(progress.loss_sum):
                raise ZsvqaError(f"The loss diverged in epoch {epoch}. Train with a smaller `learning_rate=`.")
            yield
