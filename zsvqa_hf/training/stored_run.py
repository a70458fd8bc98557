"""Deciding whether the run in a directory is reused, resumed, replaced or rejected."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from zsvqa_hf import runs
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.files import lock_output_directory
from zsvqa_hf.models.custom.recipe import CustomRecipe
from zsvqa_hf.models.recipe import Recipe
from zsvqa_hf.runs import CHECKPOINT_NAME, RECORD_NAME, RunRecord, read_record
from zsvqa_hf.specs.training import TrainSpec
from zsvqa_hf.training.data import read_training_splits

logger = logging.getLogger(__name__)

_HINT = "Pass `overwrite=True` to replace it, or choose another directory."


@dataclass
class StoredRun:
    """The content of a run directory, compared with the requested run. Only the main process uses it.

    Attributes:
        directory: The run directory, which need not exist.
        prepared: The dataset.
        recipe: The requested run's recipe.
        requested: The requested run's record, before training.
        spec: The call to `train`.
        planned_at: See `execute_run`.
    """

    directory: Path
    prepared: Prepared
    recipe: Recipe
    requested: RunRecord
    spec: TrainSpec
    planned_at: float | None = None
    _is_overwritten: bool = False

    def lock_unless_finished(self, stack: ExitStack) -> RunRecord | None:
        """Return the record of a finished run, which needs no lock. Otherwise lock the directory until `stack` closes.

        Raises:
            ZsvqaError: The directory is not a run's, is locked, or contains another run and `spec.overwrite` is false.
        """
        if finished := self._read_finished_run():
            return finished
        stack.enter_context(lock_output_directory(self.directory, "run"))
        return self._read_finished_run()

    def remove_if_overwritten(self) -> None:
        """Delete the files of a run that is being replaced. Files that zsvqa did not write remain."""
        if not self._is_overwritten:
            return
        logger.info("Replacing the run in %s.", self.directory)
        for name in runs.FILE_NAMES:
            (self.directory / name).unlink(missing_ok=True)
        spec = self.recipe.spec
        inputs = [spec.model, spec.image_encoder, *spec.options.values()]  # may name a model that the old run bundles
        for name in runs.SUBDIRECTORY_NAMES:
            if (path := self.directory / name).is_dir() and not path.is_symlink() and str(path.resolve()) not in inputs:
                shutil.rmtree(path)

    def _read_finished_run(self) -> RunRecord | None:
        """Return the stored record if no training remains."""
        self._is_overwritten = False
        if not (self.directory / RECORD_NAME).is_file():
            return None
        stored = read_record(self.directory)
        if conflict := self._describe_conflict(stored):
            if not self.spec.overwrite:
                raise ZsvqaError(f"{self.directory} contains a run {conflict}. {_HINT}")
            self._is_overwritten = True
            return None
        has_more_epochs = self.requested.spec.epochs > stored.spec.epochs and self._has_checkpoint()
        return stored if stored.finished and not has_more_epochs else None

    def _has_checkpoint(self) -> bool:
        return (self.directory / CHECKPOINT_NAME).exists()

    def _describe_conflict(self, stored: RunRecord) -> str | None:
        """Return why `stored` is neither the requested run nor its first epochs, or None if it is."""
        requested, recipe = self.requested, self.recipe
        differences = set(stored.spec.list_differences(requested.spec)) - {"unverified_class"}
        has_more_epochs = requested.spec.epochs > stored.spec.epochs
        if has_more_epochs and recipe.supports_more_epochs:
            differences.remove("epochs")
        # Another model or config also changes the defaults, which are not worth listing.
        if names := differences & {"model", "config"} or differences - {"code"}:
            old, new = stored.spec.to_dict(), requested.spec.to_dict()
            return "with " + ", ".join(f"`{name}={old.get(name)}` (now {new.get(name)})" for name in sorted(names))
        if isinstance(recipe, CustomRecipe) and (conflict := self._describe_code_conflict(stored, recipe)):
            return conflict
        if stored.data.fingerprint != requested.data.fingerprint:
            return f"on other data: its fingerprint is {stored.data.fingerprint}, not {requested.data.fingerprint}"
        if requested.data.images and stored.data.images != requested.data.images:
            return "on other images: an image file has changed"
        if isinstance(recipe, CustomRecipe) and stored.frozen_models:
            recipe.read_dataset(self.prepared)
            recipe.prepare(read_training_splits(self.prepared, requested.spec.config, recipe.train_columns).train)
            recipe.discover_inputs(stored)
        if (option := stored.find_changed_model(recipe.get_fingerprints())) == "input_data":
            return f"of {requested.spec.model}, which reads a file that has changed"
        if option:
            return f"on other weights of its {option.replace('_', ' ')}"
        if has_more_epochs and stored.finished and self.spec.epochs is not None and not self._has_checkpoint():
            return f"that cannot get more epochs without {CHECKPOINT_NAME}"
        return None

    def _describe_code_conflict(self, stored: RunRecord, recipe: CustomRecipe) -> str | None:
        model, code = self.requested.spec.model, recipe.code
        if stored.spec.options["code"] not in (code.digest, code.graph_digest):
            if not recipe.accepts_partial_code_digest(stored):
                is_recorded = stored.has_complete_code_digest or stored.spec.options["code"] != code.source_digest
                return f"of {model}, whose code {'has changed' if is_recorded else 'it does not record'}"
            message = "%s records only the code in the file of %s. If other code has changed, pass `overwrite=True`."
            if not self.spec.overwrite:
                logger.warning(message, self.directory, model)
                return None
            return f"of {model}, whose code it does not record"
        is_new = self.planned_at is not None and (self.directory / RECORD_NAME).stat().st_mtime >= self.planned_at
        if code.opaque_values and not is_new:
            values = format_examples(dict.fromkeys(code.opaque_values))
            return f"of {model}, whose code cannot be compared because it uses {values}"
        return None
