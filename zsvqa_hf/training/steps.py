"""One optimizer step on one or several processes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from zsvqa_hf.models.classifier import Examples
from zsvqa_hf.models.recipe import Batches, Recipe


class _Objective(nn.Module):
    """The loss as a module. Accelerate wraps this, so the network itself has no autocast or DDP wrapper."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.recipe = network, recipe

    def forward(self, batch: Any) -> Tensor | dict[str, Tensor]:
        return self.recipe.compute_loss_terms(self.network, batch)


class Step:
    """Trains on one global batch. Each process splits its shard into `accumulation` micro-batches."""

    def __init__(
        self, network: nn.Module, recipe: Recipe, examples: Batches, accelerator: Accelerator, accumulation: int = 1
    ) -> None:
        self.recipe, self.examples, self.accelerator, self._accumulation = recipe, examples, accelerator, accumulation
        optimizer = recipe.create_optimizer(network)
        self._word_weights = recipe.get_word_weights(network) if accelerator.use_distributed else None
        with _exclude_from_ddp(self._word_weights):
            self.objective, self.optimizer = accelerator.prepare(_Objective(network, recipe), optimizer)
        # Accelerate's wrapper takes a fifth of a linear model's step, and is needed only to scale an fp16 loss.
        self._fast_optimizer = self.optimizer.optimizer if accelerator.scaler is None else self.optimizer
        self.term_sums: dict[str, Tensor] = {}  # of the loss's named terms
        self.loss_sum = torch.zeros((), device=accelerator.device)  # read rarely: reading synchronizes
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]

    def set_learning_rate(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor

    def __call__(self, rows: Tensor, width: int, static_batch: dict[str, Tensor] | None = None) -> None:
        """Train on `rows`. `static_batch` is their batch, if one process trains on it without accumulation."""
        process_count = self.accelerator.num_processes
        shard = rows.tensor_split(process_count)[self.accelerator.process_index]  # adjacent rows may share an image
        # A process with an empty shard must still join the gradient all-reduce.
        shard, weight = (shard, 1) if len(shard) else (rows[:1], 0)
        self._fast_optimizer.zero_grad()
        micro_batches = shard.chunk(self._accumulation)
        for micro_batch in micro_batches:
            with nullcontext() if micro_batch is micro_batches[-1] else self.accelerator.no_sync(self.objective):
                loss = self.objective(static_batch or self.examples.get_batch(micro_batch, width))
                if isinstance(loss, dict):
                    for name, term in loss.items():
                        self.term_sums[name] = self.term_sums.get(name, 0) + weight * term.detach()
                    loss = sum(loss.values())
                loss = weight * loss
                # DDP averages over processes. This factor gives the mean over rows, for any shard sizes.
                self.accelerator.backward(loss * (process_count / len(rows)))
            self.loss_sum += loss.detach()
        if self._word_weights is not None:
            # Every process knows the global batch, so they agree on its words without communication.
            word_ids = cast(Examples, self.examples).questions.pad(rows, width).unique()
            _average_gradient_rows(self._word_weights, word_ids, self.accelerator)
        self._fast_optimizer.step()


@contextmanager
def _exclude_from_ddp(parameter: nn.Parameter | None) -> Iterator[None]:
    """Freeze `parameter` within the block. DDP ignores a parameter that is frozen when it wraps the module."""
    if parameter is not None:
        parameter.requires_grad_(False)
    yield
    if parameter is not None:
        parameter.requires_grad_(True)


def _average_gradient_rows(parameter: nn.Parameter, indices: Tensor, accelerator: Accelerator) -> None:
    """Average over the processes a gradient that is zero outside the rows of the sorted, distinct `indices`."""
    gradient = parameter.grad
    assert gradient is not None
    if not gradient.is_sparse:
        gradient.index_copy_(0, indices, accelerator.reduce(gradient.index_select(0, indices), "mean"))
        return
    gradient, block = gradient.coalesce(), parameter.new_zeros(len(indices), parameter.shape[1])
    block.index_copy_(0, torch.searchsorted(indices, gradient.indices()[0]), gradient.values())
    parameter.grad = torch.sparse_coo_tensor(
        indices[None], accelerator.reduce(block, "mean"), parameter.shape, is_coalesced=True, check_invariants=False
    )
