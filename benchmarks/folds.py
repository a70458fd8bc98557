"""How much the estimated cost depends on the split seed: six word folds against three seeds of the paired configs.

Both take six trainings of `bow`. The target is at most half the standard deviation, for each word location.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev

import zsvqa_hf

DESIGNS = {"word_fold": [0], "paired": [0, 1, 2]}  # the training seeds of each split family
LOCATIONS = ("question", "answer")


def measure_effects(source: str, split_seed: int) -> dict[str, dict]:
    with tempfile.TemporaryDirectory() as scratch:
        prepared = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(source, Path(scratch, "data"), seed=split_seed, folds=6))
        effects = {}
        for family, seeds in DESIGNS.items():
            runs = [
                zsvqa_hf.train(prepared, config, "bow", Path(scratch, f"{config}-{seed}"), seed=seed).root
                for config in prepared.list_family_configs(family)
                for seed in seeds
            ]
            effects[family] = dict(zsvqa_hf.effect(prepared, runs=runs))
        return effects


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="any source that `zsvqa prepare` reads")
    parser.add_argument("--split-seeds", type=int, default=10)
    arguments, has_failed = parser.parse_args(), False
    trials = [measure_effects(arguments.source, seed) for seed in range(arguments.split_seeds)]
    print(
        "| word in | design | cost ± standard deviation | intervals that cover the mean |\n| --- | --- | ---: | ---: |"
    )
    for location in LOCATIONS:
        deviations = {}
        for family in DESIGNS:
            costs = [trial[family][location] for trial in trials if trial[family][location]["count"]]
            mean, deviations[family] = (function(cost["cost"] for cost in costs) for function in (fmean, stdev))
            covered_count = sum(cost["interval"][0] <= mean <= cost["interval"][1] for cost in costs)
            print(
                f"| {location} | {family} | {mean:.2f} ± {deviations[family]:.2f} | {covered_count} of {len(costs)} |"
            )
        has_failed |= deviations["word_fold"] > deviations["paired"] / 2
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
