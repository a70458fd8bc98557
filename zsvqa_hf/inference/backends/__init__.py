"""The registry of inference backends."""

from zsvqa_hf.inference.backends.base import InferenceBackend
from zsvqa_hf.registry import Registry
from zsvqa_hf.specs.inference import PredictSpec

# Backends are imported in this order until one accepts the spec, so those that need no torch come first.
BACKENDS: Registry[type[InferenceBackend]] = Registry(
    "inference backend",
    {
        "server": "zsvqa_hf.inference.backends.server:ServerBackend",
        "run": "zsvqa_hf.inference.backends.run:RunBackend",
        "vlm": "zsvqa_hf.inference.backends.vlm:VlmBackend",
    },
)


def create_backend(spec: PredictSpec) -> InferenceBackend:
    """Instantiate the backend that accepts `spec`."""
    return next(backend_class for backend_class in BACKENDS.values() if backend_class.accepts(spec))(spec)
