"""Provides `zsvqa_hf.text.matching` under the same relative name. `evaluate.load` does not copy subpackages."""

from . import matching as matching
