"""The coverage of the cost's intervals and the false positive rate of its comparisons, in simulation.

Each trial draws new words, images and trainings. A few words are very frequent, and the words' effects differ widely.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.cost_simulation import SCENARIOS, measure_calibration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trial_count, has_failed = parser.parse_args().trials, False
    print("| scenario | design | seeds | coverage | of the net cost | false positives: accuracy | cost |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for (name, scenario), fold_count, seed_count in product(SCENARIOS.items(), (6, None), (1, 3)):
        result = measure_calibration(scenario, fold_count, seed_count, trial_count)
        cells = ["" if rate is None else f"{100 * rate:.1f}" for rate in result]
        print(f"| {name} | {'folds' if fold_count else 'pair'} | {seed_count} | {' | '.join(cells)} |", flush=True)
        has_failed |= not all(0.93 <= rate <= 0.98 for rate in result[:2] if rate is not None) or max(result[2:]) > 0.07
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
