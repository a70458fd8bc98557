"""Time `metric.compute` on 530,000 rows, against an `evaluate.Metric` that only counts the rows."""

import datasets
import evaluate
import msgspec
import numpy as np
from harness import TargetChecker, get_synthetic_corpus, time_call

import zsvqa_hf

BATCH_SIZE = 500


class RowCountMetric(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        names = ("predictions", "references", "question_types")
        features = datasets.Features({name: datasets.Value("string") for name in names})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions: list[str], references: list[str], question_types: list[str]) -> dict[str, int]:
        return {"count": len(predictions)}


def main() -> None:
    path = get_synthetic_corpus() / "Annotations/mscoco_val2014_annotations.json"
    rows = msgspec.json.decode(path.read_bytes())["annotations"]
    references = [row["answers"][0]["answer"] for row in rows]
    permutation = np.random.default_rng(0).permutation(len(rows)).tolist()
    columns = {
        "predictions": [references[random_row if row % 2 else row] for row, random_row in enumerate(permutation)],
        "references": references,
        "question_types": [row["question_type"] for row in rows],
    }
    del rows

    def compute_in_batches(metric: evaluate.Metric) -> None:
        for start in range(0, len(references), BATCH_SIZE):
            metric.add_batch(**{name: column[start : start + BATCH_SIZE] for name, column in columns.items()})
        metric.compute()

    optimized, baseline, checker = evaluate.load(zsvqa_hf.METRIC_PATH), RowCountMetric(), TargetChecker()
    checker.check_speedup(
        f"metric.compute, {len(references):,} rows",
        optimized=time_call(lambda: optimized.compute(**columns)),
        baseline=time_call(lambda: baseline.compute(**columns)),
        target=2,
    )
    checker.check_speedup(
        f"add_batch, {BATCH_SIZE} rows at a time, then compute",
        optimized=time_call(lambda: compute_in_batches(optimized)),
        baseline=time_call(lambda: compute_in_batches(baseline)),
        target=2,
    )
    checker.exit()


if __name__ == "__main__":
    main()
