"""The display name of each model, from its metadata or its path."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.report.records import Seed
from zsvqa_hf.scoring.file_names import parse_model_name, strip_config_and_seed
from zsvqa_hf.scoring.predictions import Predictions
from zsvqa_hf.splits import get_family

_MAX_VALUE_LENGTH = 30


def identify_model(path: Path, predictions: Predictions, prepared: Prepared) -> tuple[str, str, str]:
    """Return the model's label, and the config and split under which its predictions are reported."""
    config, split = predictions.find_split(prepared)
    if not (metadata := predictions.metadata):
        return parse_model_name(path) or path.stem, config, split
    label = predictions.run.label if predictions.run else metadata.model
    training_config = metadata.trained_on or config
    # The conditions of a family share their test rows, so only the training config distinguishes them.
    if get_family(training_config) == get_family(config):
        return label, training_config, split
    return f"{label}, trained on {training_config}", config, split


def disambiguate_labels(seeds: list[Seed]) -> list[Seed]:
    """Extend a label that two models share: by the differing settings, else by a path suffix, else by an index."""
    seeds = [_append_differing_settings(seed, seeds) for seed in seeds]
    conflicts = _find_conflicts(seeds)
    paths = [list(filter(None, map(strip_config_and_seed, seed.path.resolve().parts[1:]))) for seed in seeds]
    path_suffixes = (["/".join(parts[-depth:]) for parts in paths] for depth in (1, 2, 3))
    for suffixes in [*path_suffixes, range(1, len(seeds) + 1)]:
        renamed = [
            replace(seed, label=f"{seed.label}, {suffix}") if (seed.label, seed.config) in conflicts else seed
            for seed, suffix in zip(seeds, suffixes, strict=True)
        ]
        if not _find_conflicts(renamed):
            break
    return renamed


def _find_conflicts(seeds: list[Seed]) -> set[tuple[str, str]]:
    return {(first.label, first.config) for first, second in combinations(seeds, 2) if first.has_conflict(second)}


def _format_settings(seed: Seed) -> dict[str, str]:
    return {name: Path(str(value)).name[:_MAX_VALUE_LENGTH] for name, value in seed.settings.items() if name != "code"}


def _append_differing_settings(seed: Seed, seeds: list[Seed]) -> Seed:
    same_label = [other for other in seeds if other.label == seed.label and other.run]
    conflicts = [
        (_format_settings(first), _format_settings(second))
        for first, second in combinations(same_label, 2)
        if first.has_conflict(second)
    ]
    differences = [
        f"{name} {value}"
        for name, value in _format_settings(seed).items()
        if any(first.get(name) != second.get(name) for first, second in conflicts)
    ]
    return replace(seed, label=", ".join([seed.label, *differences]))
