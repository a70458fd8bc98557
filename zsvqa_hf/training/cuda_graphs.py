"""Replaying optimizer steps from CUDA graphs, which launch all of a step's kernels with one call."""

import logging
import warnings
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from zsvqa_hf.errors import ZsvqaError, describe_cause
from zsvqa_hf.training.steps import Step

logger = logging.getLogger(__name__)

_WIDTH_MULTIPLE = 8  # wider batches than `_MAX_EXACT_WIDTH` are padded to this, to limit the number of graphs
_MAX_EXACT_WIDTH = 24


class GraphedStep:
    """A `Step` with one CUDA graph per batch shape.

    A graph reads its row indices from a static tensor, or the whole batch if the recipe builds batches on the host.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self.examples, self.accelerator, self.loss_sum = step.examples, step.accelerator, step.loss_sum
        self.set_learning_rate, self.term_sums = step.set_learning_rate, step.term_sums
        self._graphs: dict[Hashable, tuple[list[Tensor], Callable[[], None]]] = {}
        self._is_eager = False
        device = step.accelerator.device
        self._stream, self._memory_pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        for group in step.optimizer.param_groups:
            group["lr"] = torch.tensor(group["lr"], device=device)  # a number would be frozen into the graph
            group["capturable"] = True
        for state in step.optimizer.state.values():  # of a resumed run, which keeps its step counts on the host
            state.update({name: value.to(device) for name, value in state.items()})

    def __call__(self, rows: Tensor, width: int) -> None:
        if not self._step.recipe.builds_batches_on_host:
            width += -width % _WIDTH_MULTIPLE if width > _MAX_EXACT_WIDTH else 0
            self._run_graph((len(rows), width), [rows], lambda rows: self._step(rows, width))
        elif batch := self._collate_static_batch(rows, width):
            shape = len(rows), *(tensor.shape for tensor in batch.values())
            self._run_graph(
                shape,
                list(batch.values()),
                lambda *tensors: self._step(rows, width, dict(zip(batch, tensors, strict=True))),
            )
        else:
            self._step(rows, width)

    def _collate_static_batch(self, rows: Tensor, width: int) -> dict[str, Tensor] | None:
        """Return the batch for a graph, or None. The first one tests whether the model can be captured."""
        if self._is_eager:
            return None
        batch = self._step.recipe.collate_static_batch(self.examples.get_batch(rows, width))
        if batch and not self._graphs and _is_synchronizing(partial(self._step.objective, batch)):
            self._is_eager = True
            return None
        return batch

    def _run_graph(self, shape: Hashable, inputs: list[Tensor], function: Callable[..., None]) -> None:
        """Apply `function` to `inputs` through the graph of `shape`, which its first use captures."""
        if shape in self._graphs:
            static_inputs, replay = self._graphs[shape]
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            replay()
        else:
            static_inputs = [tensor.clone() for tensor in inputs]
            self._graphs[shape] = static_inputs, self._capture(partial(function, *static_inputs))

    def _capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Call `function` once, and return a function that replays it with one launch."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # a real step, which also allocates the optimizer state and library workspaces
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # The graphs can share a memory pool, because no step reads another's intermediate tensors.
        try:
            with torch.cuda.graph(graph, self._memory_pool, self._stream):
                function()  # recorded, not run
        except RuntimeError as error:  # a failed capture leaves CUDA's state undefined, so training cannot continue
            raise ZsvqaError(
                f"The training step cannot be captured as a CUDA graph ({describe_cause(error)}). "
                "Pass `cuda_graphs=False`."
            ) from error
        return graph.replay


def _is_synchronizing(function: Callable[[], object]) -> bool:
    """Return whether `function` waits for the device, as a mixture of experts does. A graph cannot record that."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        except RuntimeError as error:  # the eager step raises any other cause again
            logger.debug("Steps are not replayed from CUDA graphs: %r", error)
            return True
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return False
