"""Scoring predictions from memory, files or runs: simple accuracy, the mean-per-type family, and paired tests."""

from zsvqa_hf.scoring.api import compare, score, score_split
from zsvqa_hf.scoring.comparisons import Comparison
from zsvqa_hf.scoring.references import Sample
from zsvqa_hf.scoring.results import Result

__all__ = ["Comparison", "Result", "Sample", "compare", "score", "score_split"]
