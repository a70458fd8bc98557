"""The cost of an unseen word: the accuracy that a model loses on the words that its training rows lack."""

from zsvqa_hf.cost.api import effect
from zsvqa_hf.cost.effects import Effect, EffectComparison

__all__ = ["Effect", "EffectComparison", "effect"]
