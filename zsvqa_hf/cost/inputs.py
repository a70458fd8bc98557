"""Reads the runs and files of `effect`, and assigns each to a model and a condition."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from zsvqa_hf.cost.effects import PRETRAINED_WARNING, ModelConditions
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.files import to_path, to_paths
from zsvqa_hf.runs import RECORD_NAME, read_record
from zsvqa_hf.scoring.file_names import parse_model_name, parse_seed, strip_config_and_seed
from zsvqa_hf.scoring.files import FileScorer, require_one_model
from zsvqa_hf.scoring.predictions import Predictions
from zsvqa_hf.specs.scoring import EffectSpec, ReferenceOptions
from zsvqa_hf.splits import CONFIGS, COST_FAMILIES, PAIRED, get_conditions, get_family

logger = logging.getLogger(__name__)

_DEFAULT_LABEL = "model"
_SYNTAX_HINT = "Pass each file as MODEL:CONFIG=FILE, such as blip:word_fold_0=a.json."

_Conditions = dict[str, list[Predictions]]  # the seeds, by config


class _Input(NamedTuple):
    label: str
    fingerprint: str  # distinguishes models with the same label
    config: str
    predictions: Predictions
    seed: object  # equal for two inputs of a model and a config that are not known to be different seeds


def read_models(spec: EffectSpec) -> list[ModelConditions]:
    """Read and align the predictions of each model.

    Raises:
        ZsvqaError: A model lacks a condition, or an input is invalid, repeated or from another condition.
    """
    if bool(spec.runs) == (spec.seen is not None or spec.unseen is not None):
        raise ZsvqaError("Pass either `runs=`, or both `seen=` and `unseen=`.")
    prepared = Prepared.open(spec.data)
    scorer = FileScorer(spec, ReferenceOptions(data=prepared, split=spec.split))
    if spec.runs:
        models = _group_inputs(prepared, list(_iter_inputs(scorer, prepared, to_paths(spec.runs))))
    else:
        models = {_DEFAULT_LABEL: _read_pair(scorer, to_paths(spec.seen or ()), to_paths(spec.unseen or ()))}
    seeds = [seeds for conditions in models.values() for seeds in conditions.values()]
    aligned = iter(scorer.align(*seeds, configs=list(chain(*models.values()))))
    return [
        ModelConditions(
            label,
            prepared,
            {config: next(aligned) for config in conditions},
            [PRETRAINED_WARNING]
            if any(seed.has_pretrained_text_encoder for seed in chain(*conditions.values()))
            else [],
        )
        for label, conditions in models.items()
    ]


def _read_pair(scorer: FileScorer, seen: Sequence[Path], unseen: Sequence[Path]) -> _Conditions:
    configs = get_conditions(PAIRED)
    conditions = {configs["seen"]: scorer.read_seeds(seen), configs["unseen"]: scorer.read_seeds(unseen)}
    if shared_paths := {path.resolve() for path in seen} & {path.resolve() for path in unseen}:
        raise ZsvqaError(
            f"`seen=` and `unseen=` both contain {format_examples(sorted(shared_paths))}. "
            f"Pass separate runs trained on {configs['seen']} and {configs['unseen']}."
        )
    hint = f"Pass the model trained on {configs['seen']} as `seen=`, and on {configs['unseen']} as `unseen=`."
    for config, seeds in conditions.items():
        for seed in seeds:
            _verify_config(seed, config, hint)
            if not seed.metadata and seed.config_from_path not in (None, config):
                raise ZsvqaError(f"By its name, {seed.origin} is not of {config}, so it may be swapped. {hint}")
    seen_names, unseen_names = (set(filter(None, map(_get_model_name, seeds))) for seeds in conditions.values())
    if seen_names and unseen_names and seen_names.isdisjoint(unseen_names):
        raise ZsvqaError(
            f"`seen=` and `unseen=` are of different models: {format_examples(sorted(seen_names | unseen_names))}. "
            "If they are one model, pass each file to `runs=` as CONFIG=FILE."
        )
    require_one_model(list(chain(*conditions.values())))
    return conditions


def _get_model_name(predictions: Predictions) -> str | None:
    """Return the recorded model, or that in a file name that also has the config."""
    if predictions.metadata:
        return strip_config_and_seed(predictions.metadata.model)
    return strip_config_and_seed(predictions.files[0].path.stem) if predictions.config_from_path else None


def _verify_config(predictions: Predictions, config: str, hint: str) -> None:
    if (metadata := predictions.metadata) and (recorded := metadata.trained_on or metadata.config) != config:
        raise ZsvqaError(f"{predictions.origin} was made on {recorded}, not {config}. {hint}")


def _iter_inputs(scorer: FileScorer, prepared: Prepared, arguments: Sequence[Path]) -> Iterator[_Input]:
    for argument in arguments:
        prefix, _, file = str(argument).partition("=")
        label, _, config = prefix.rpartition(":")
        if file and config in CONFIGS:
            predictions = scorer.read([path := to_path(file)])
            _verify_config(predictions, config, "Correct the name before the equals sign.")
            yield _Input(label or _DEFAULT_LABEL, "", config, predictions, path.resolve())
        elif not argument.name.endswith(".about.json"):  # the shell pattern *.json also matches metadata files
            run_directories = [record.parent for record in sorted(argument.rglob(RECORD_NAME))]
            for path in run_directories or [argument]:
                if not run_directories or get_family(read_record(path).spec.config) in COST_FAMILIES:
                    yield _identify_input(scorer.read([path]), path, prepared)


def _identify_input(predictions: Predictions, path: Path, prepared: Prepared) -> _Input:
    if run := predictions.run:
        return _Input(run.label, run.record.model_fingerprint, run.config, predictions, run.record.spec.seed)
    if metadata := predictions.metadata:
        return _Input(metadata.model, "", metadata.trained_on or metadata.config, predictions, parse_seed(path))
    if (config := predictions.find_named_config(prepared.configs)) is None:
        raise ZsvqaError(f"The name of {path} contains no config of {prepared.root}. {_SYNTAX_HINT}")
    return _Input(parse_model_name(path) or _DEFAULT_LABEL, "", config, predictions, parse_seed(path))


def _group_inputs(prepared: Prepared, inputs: Sequence[_Input]) -> dict[str, _Conditions]:
    """Return each model's conditions, in the first split family for which it has any."""
    groups: dict[tuple[str, str], list[_Input]] = defaultdict(list)
    for item in inputs:
        groups[item.label, item.fingerprint].append(item)
    families = [prepared.list_family_configs(family) for family in COST_FAMILIES]
    models: dict[str, _Conditions] = {}
    for (label, _), items in groups.items():
        configs = next((family for family in families if any(item.config in family for item in items)), [])
        if ignored := [item.predictions.origin for item in items if item.config not in configs]:
            logger.info("The cost of %s does not use %s.", label, format_examples(ignored))
        conditions = {config: [item for item in items if item.config == config] for config in configs}
        if missing := [config for config, seeds in conditions.items() if not seeds]:
            raise ZsvqaError(
                f"{label} has no run or file for {format_examples(missing, len(missing))}. A cost needs all of "
                f"{configs[0]} to {configs[-1]}, trained with the same settings. Files that belong to one model but "
                "differ in their names can be passed as CONFIG=FILE."
            )
        for config, seeds in conditions.items():
            if len({item.seed for item in seeds}) < len(seeds):
                origins = format_examples(item.predictions.origin for item in seeds)
                raise ZsvqaError(f"These are the same seed of {label} on {config}: {origins}. {_SYNTAX_HINT}")
        if conditions:
            unique_label = f"{label} ({len(models) + 1})" if label in models else label
            models[unique_label] = {
                config: [item.predictions for item in seeds] for config, seeds in conditions.items()
            }
    if not models:
        raise ZsvqaError(
            f"No run or file is of the word folds or the paired configs of {prepared.root}. Build the folds with "
            "`zsvqa prepare --folds 6` and train on each, or use `zsvqa run`."
        )
    return models
