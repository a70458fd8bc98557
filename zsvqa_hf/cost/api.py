"""The public function `effect`."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from zsvqa_hf.cost.effects import Effect, EffectComparison, ModelConditions, compare_effects, measure_effect
from zsvqa_hf.cost.inputs import read_models
from zsvqa_hf.io.files import to_path
from zsvqa_hf.scoring.per_example import build_per_example_table, check_per_example_output, write_per_example_table
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.scoring import EffectSpec


@accept_fields(EffectSpec)
def effect(spec: EffectSpec) -> Effect | EffectComparison:
    """Measure the accuracy that a model loses on questions with a word that it was not trained on.

    Pass the runs or prediction files of the word folds or of the paired configs as `runs`, for one or more models.
    One model's paired configs can also be passed as `seen` and `unseen`.

    Args:
        spec: The fields of `EffectSpec`.

    Returns:
        For one model, the cost of a held-out word in the question and in the answer, overall and by group. For
        several, `models` has that result for each, and `comparisons` the tests between them.

    Raises:
        ZsvqaError: An input is invalid, a model lacks a condition, or a run or file is of another condition.
    """
    if spec.per_example:
        check_per_example_output(to_path(spec.per_example))
    models = read_models(spec)
    effects = {model.label: measure_effect(model) for model in models}
    if spec.per_example:
        write_per_example_table(to_path(spec.per_example), pa.concat_tables(_iter_example_tables(models)))
    return {"models": effects, "comparisons": compare_effects(models)} if len(models) > 1 else effects.popitem()[1]


def _iter_example_tables(models: Sequence[ModelConditions]) -> Iterator[pa.Table]:
    """Yield each seed's rows. `role` is the part of a row's score in the cost: seen, unseen or null."""
    for model in models:
        design = model.observations.design
        for index, (config, seeds) in enumerate(model.conditions.items()):
            roles = np.full(len(model.references.question_ids), None)
            roles[design.row[design.is_seen[index]]] = "seen"
            roles[design.row[design.condition == index]] = "unseen"
            for seed_index, seed in enumerate(seeds):
                table = build_per_example_table(seed, model=model.label, config=config, seed_index=seed_index)
                yield table.append_column("role", pa.array(roles, pa.string()))
