"""The interface between `predict` and a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.journal import Batch
from zsvqa_hf.inference.requests import Requests
from zsvqa_hf.runs import Run
from zsvqa_hf.specs.inference import PredictSpec

T = TypeVar("T")


class ProcessGroup:
    """The processes that execute one job. This base class is a single process."""

    def gather(self, value: T) -> list[T]:
        """Return every process's `value`, in rank order."""
        return [value]

    def run_on_main_rank(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on the main process only. Every process receives its result or its error."""
        return function(*args)


class InferenceBackend(ABC):
    """A model that answers requests. The defaults describe an external model that generates free text.

    The constructor validates the options, and neither downloads nor loads a model.

    Attributes:
        name: The model's name in the metadata of the predictions.
        matching: The answer matching that the predictions are scored with by default.
        uses_images: Whether the requests need their images.
        run: The run that trained the model, if its training data is known.
    """

    name: str
    matching: str | None = "lenient"
    run: Run | None = None

    def __init__(self, spec: PredictSpec) -> None:
        self.spec, self.uses_images = spec, not spec.no_images

    @classmethod
    @abstractmethod
    def accepts(cls, spec: PredictSpec) -> bool:
        """Return whether `spec` names a model of this backend."""

    @abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Return everything besides the requests that determines the completions. It is stored with them."""

    @abstractmethod
    def generate(self, requests: Requests) -> Iterator[Batch]:
        """Answer the requests that are not completed yet. Call this inside `open_process_group`.

        Args:
            requests: All requests of the job, identical on every process.

        Yields:
            Batches of completions by row index. Every process receives every batch.
        """

    def set_default_prompt(self, prompt: str) -> None:  # noqa: B027  (a trained run keeps its prompt)
        """Use `prompt` unless the spec or the model determines another. Call this before `get_settings`."""

    def list_notes(self) -> list[str]:
        """Return the caveats that `generate` found, which are stored with the predictions."""
        return []

    def open_process_group(self) -> AbstractContextManager[ProcessGroup]:
        """Join the processes that share the job."""
        return nullcontext(ProcessGroup())


def reject_model_code(spec: PredictSpec) -> None:
    """Raise `ZsvqaError` if `spec` has `code=`, which only a trained run can use."""
    if spec.code is not None:
        raise ZsvqaError(f"{spec.model} is not a run of your own class. Leave out `code=`.")
