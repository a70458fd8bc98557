"""Read and score runs and predictions files, and group them into models."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.report.labels import disambiguate_labels, identify_model
from zsvqa_hf.report.records import Entry, Seed, group_by
from zsvqa_hf.report.results import Results
from zsvqa_hf.scoring.file_names import parse_seed
from zsvqa_hf.scoring.predictions import Predictions, resolve_scoring_spec
from zsvqa_hf.scoring.references import References
from zsvqa_hf.specs.scoring import MatchingOptions


def load_results(prepared: Prepared, paths: Sequence[Path], options: MatchingOptions | None = None) -> Results:
    """Score each run directory or predictions file in `paths` against `prepared`."""
    if not paths:
        raise ZsvqaError("There is nothing to report. Pass at least one run directory or predictions file.")
    options = options or MatchingOptions()
    read_references = cache(lambda config, split: References.from_split(prepared, config, split))
    inputs = {
        path: Predictions.read([path])
        for path in {path.resolve(): path for path in paths}.values()
        if not path.name.endswith(".about.json")  # the shell pattern *.json also matches metadata files
    }
    if not inputs:
        raise ZsvqaError(f"{paths[0]} is the metadata of a predictions file. Pass the predictions file itself.")
    seeds = []
    for path, predictions in inputs.items():
        label, config, split = identify_model(path, predictions, prepared)
        references = read_references(config, split).apply_sample(predictions.sample)
        spec = resolve_scoring_spec(inputs.values(), references, options.matching)
        aligned = predictions.align_with_spec(references, spec, missing_as_wrong=options.missing_as_wrong)
        number = predictions.run.record.spec.seed if predictions.run else parse_seed(path)
        is_pretrained = predictions.has_pretrained_text_encoder
        seeds.append(Seed(label, config, split, number, path, aligned, predictions.run, is_pretrained))
    seeds = disambiguate_labels(seeds)
    configs, labels = prepared.configs, list(dict.fromkeys(seed.label for seed in seeds))
    seeds.sort(key=lambda seed: (configs.index(seed.config), seed.split, labels.index(seed.label), seed.number or 0))
    groups = group_by(seeds, lambda seed: (seed.label, seed.config, seed.split))
    return Results(prepared, [Entry(label, config, split, group) for (label, config, split), group in groups.items()])
