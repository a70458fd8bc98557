"""Zero-shot visual question answering for the Hugging Face stack.

Each command of `zsvqa` is a function here. They are imported on first use, so that `import zsvqa_hf` imports neither
torch nor spaCy nor `datasets`.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.version import __version__ as __version__

# A wheel bundles the metric and the loading script inside the package. In a checkout they are beside it.
_PACKAGE = Path(__file__).resolve().parent
_BUNDLE = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
METRIC_PATH = str(_BUNDLE / "metrics" / "mean_per_type")
DATASET_SCRIPT_PATH = str(_BUNDLE / "dataset_script" / "tdiuc")

_MODULES = {
    "ModelSpec": "specs.training",
    "Prepared": "dataset.prepared",
    "ask": "inference.ask",
    "audit": "dataset.audit",
    "compare": "scoring",
    "effect": "cost",
    "export": "dataset.export",
    "image_features": "encoders.features",
    "load": "dataset.loading",
    "predict": "inference.predict",
    "prepare": "dataset.preparation",
    "profile": "profiling.api",
    "run": "experiment",
    "score": "scoring",
    "text_features": "encoders.features",
    "train": "training.train",
    "write_report": "report",
}

if TYPE_CHECKING:  # type checkers see these and no `__getattr__`, so they reject a misspelled name
    from zsvqa_hf.cost import effect as effect
    from zsvqa_hf.dataset.audit import audit as audit
    from zsvqa_hf.dataset.export import export as export
    from zsvqa_hf.dataset.loading import load as load
    from zsvqa_hf.dataset.preparation import prepare as prepare
    from zsvqa_hf.dataset.prepared import Prepared as Prepared
    from zsvqa_hf.encoders.features import image_features as image_features
    from zsvqa_hf.encoders.features import text_features as text_features
    from zsvqa_hf.experiment import run as run
    from zsvqa_hf.inference.ask import ask as ask
    from zsvqa_hf.inference.predict import predict as predict
    from zsvqa_hf.profiling.api import profile as profile
    from zsvqa_hf.report import write_report as write_report
    from zsvqa_hf.scoring import compare as compare
    from zsvqa_hf.scoring import score as score
    from zsvqa_hf.specs.training import ModelSpec as ModelSpec
    from zsvqa_hf.training.train import train as train
else:
    __all__ = ["DATASET_SCRIPT_PATH", "METRIC_PATH", "ZsvqaError", "__version__", *_MODULES]

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
