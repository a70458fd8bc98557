"""What the backends that execute a model with torch have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from accelerate import Accelerator

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.backends.base import InferenceBackend, ProcessGroup
from zsvqa_hf.inference.requests import Requests
from zsvqa_hf.io.files import StrPath, to_path
from zsvqa_hf.runs import RECORD_NAME
from zsvqa_hf.runtime.accelerator import open_accelerator
from zsvqa_hf.runtime.collectives import gather_objects, run_on_main_rank
from zsvqa_hf.specs.inference import PredictSpec, ServerOptions
from zsvqa_hf.vlm.loading import ADAPTER_CONFIG
from zsvqa_hf.vlm.model import Vlm
from zsvqa_hf.vlm.prompting import Completion

T = TypeVar("T")


@dataclass(frozen=True)
class _AcceleratorGroup(ProcessGroup):
    accelerator: Accelerator

    def gather(self, value: T) -> list[T]:
        return gather_objects(value)

    def run_on_main_rank(self, function: Callable[..., T], *args: Any) -> T:
        return run_on_main_rank(self.accelerator, partial(function, *args))


class LocalBackend(InferenceBackend):
    """A backend that executes its model in this process, and in the others of an `accelerate launch`."""

    _accelerator: Accelerator

    def __init__(self, spec: PredictSpec) -> None:
        super().__init__(spec)
        if options := list(spec.get_overrides(ServerOptions)):
            raise ZsvqaError(f"`{options[0]}=` applies only to a served model. Pass `server=`, or leave it out.")

    @contextmanager
    def open_process_group(self) -> Iterator[ProcessGroup]:
        with open_accelerator() as self._accelerator:
            yield _AcceleratorGroup(self._accelerator)

    def _generate_with_vlm(self, vlm: Vlm, requests: Requests) -> Iterator[dict[int, Completion]]:
        return vlm.generate_distributed(
            requests.list_questions(),
            requests.resolve_image_paths(),
            self._accelerator,
            batch_size=self.spec.batch_size,
            completed_rows=requests.completed_rows,
        )


def is_run_directory(model: StrPath) -> bool:
    """Return whether `model` must be opened as a run: any directory that is not an external model or adapter."""
    directory = to_path(model)
    is_external = any((directory / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    return (directory / RECORD_NAME).exists() or (directory.is_dir() and not is_external)
