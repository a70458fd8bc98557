"""Scores several runs and prediction files on the same questions, under one `ScoringSpec`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.scoring.predictions import Predictions, resolve_scoring_spec
from zsvqa_hf.scoring.references import References, Sample
from zsvqa_hf.scoring.results import AlignedPredictions
from zsvqa_hf.specs.scoring import PredictionOptions, ReferenceOptions


@dataclass(frozen=True)
class FileScorer:
    """Reads and aligns the prediction files of `score`, `compare` and `effect`."""

    options: PredictionOptions
    source: ReferenceOptions
    answer_key: Mapping[str, int] | None = None

    def read(self, paths: Sequence[Path]) -> Predictions:
        """Read one run, or pool one model's files."""
        id_column, answer_column = self.options.id_column, self.options.answer_column
        return Predictions.read(paths, split=self.source.split, id_column=id_column, answer_column=answer_column)

    def read_seeds(self, paths: Sequence[Path]) -> list[Predictions]:
        """Read one model's seeds, each a run or a file."""
        paths = [
            path for path in paths if not path.name.endswith(".about.json")
        ]  # a shell glob such as *.json matches these too
        if not paths:
            raise ZsvqaError("One model has no predictions. Pass a run or a file for each of its seeds.")
        seeds = [self.read([path]) for path in paths]
        require_one_model(seeds)
        fingerprints = [seed.run.record.spec.fingerprint if seed.run else Path(seed.origin).resolve() for seed in seeds]
        if duplicates := [path for path, seed in zip(paths, fingerprints, strict=True) if fingerprints.count(seed) > 1]:
            raise ZsvqaError(
                f"These are the same seed, and would count as several: {format_examples(duplicates)}. Pass each once."
            )
        return seeds

    def align(
        self, *models: Sequence[Predictions], configs: Sequence[str | None] = ()
    ) -> list[list[AlignedPredictions]]:
        """Align each model's seeds with their references, under one spec. `configs` gives each model its config."""
        all_seeds = list(chain(*models))
        references = self._read_references(models, configs, self._resolve_sample(all_seeds))
        spec = resolve_scoring_spec(all_seeds, references[0], self.options.matching, self.answer_key)
        missing_as_wrong, ignore_extra = self.options.missing_as_wrong, self.options.ignore_extra
        aligned = (
            seed.align_with_spec(questions, spec, missing_as_wrong=missing_as_wrong, ignore_extra=ignore_extra)
            for seed, questions in zip(all_seeds, references, strict=True)
        )
        return [[next(aligned) for _ in seeds] for seeds in models]

    def _read_references(
        self, models: Sequence[Sequence[Predictions]], configs: Sequence[str | None], sample: Sample | None
    ) -> list[References]:
        """Return the references of each seed of each model."""
        source = self.source
        if source.data is None:
            references = References.from_source(
                source.gt_ann, source.columns, source.config, source.split, source.reference_type
            )
            return [references.apply_sample(sample)] * sum(map(len, models))
        if source.columns:
            raise ZsvqaError(
                "`columns=` is for `gt_ann=`. Name the predictions' columns with `id_column=` and `answer_column=`."
            )
        prepared = Prepared.open(source.data)
        if source.reference_type not in (None, prepared.reference_type):
            raise ZsvqaError(
                f"The reference type of {prepared.root} is {prepared.reference_type}. Omit `reference_type=`, or pass "
                "it to `zsvqa prepare`."
            )
        read_split = cache(lambda config, split: References.from_split(prepared, config, split, sample))
        return [
            read_split(*seed.find_split(prepared, config, source.split, sample))
            for seeds, config in zip(models, configs or [source.config] * len(models), strict=True)
            for seed in seeds
        ]

    def _resolve_sample(self, predictions: Sequence[Predictions]) -> Sample | None:
        """Return the smallest of the requested and recorded samples, which all models have answered."""
        requested = None if self.options.per_type is None else Sample(self.options.per_type, self.options.seed)
        samples = [sample for sample in (requested, *(seed.sample for seed in predictions)) if sample]
        if len(seeds := sorted({sample.seed for sample in samples})) > 1:
            raise ZsvqaError(
                f"The samples have different seeds ({format_examples(seeds)}). Use the same `seed=` for all."
            )
        return min(samples, key=lambda sample: sample.per_type, default=None)


def require_one_model(predictions: Sequence[Predictions]) -> None:
    """Raise `ZsvqaError` if runs differ in more than their seed and config."""
    runs = [seed.run for seed in predictions if seed.run]
    if len(models := {run.model: run.root for run in runs}) > 1:
        descriptions = format_examples(f"{origin} ({model})" for model, origin in models.items())
        raise ZsvqaError(f"These runs are of different models: {descriptions}. Give one model's runs.")
    for run in runs:
        if differences := sorted({*run.record.spec.list_differences(runs[0].record.spec)} - {"seed", "config"}):
            raise ZsvqaError(
                f"{runs[0].root} and {run.root} differ in more than their seed and config: {', '.join(differences)}. "
                "Give one model's runs."
            )
