"""`bow_resnet`, `bow` and `img`: one linear layer over a binary bag of words, the image's features, or both."""

import math
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from zsvqa_hf.encoders.pretrained import RESNET18
from zsvqa_hf.models.classifier import PADDING, UNKNOWN, Classifier, Examples, Questions, encode_words


class LinearVqa(nn.Module):
    """The layer has a word block and an image block. The word block sums rows, without building the bag."""

    image_mean: Tensor
    image_scale: Tensor

    def __init__(self, *, words: int, image_size: int, answers: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(answers))
        self.word_weights = nn.Parameter(torch.zeros(words, answers)) if words else None
        self.image_weights = nn.Parameter(torch.zeros(image_size, answers)) if image_size else None
        self.register_buffer("image_mean", torch.zeros(image_size))
        self.register_buffer("image_scale", torch.ones(image_size))

    def standardize(self, mean: Tensor, std: Tensor) -> None:
        """Scale the image features to about the norm of one word, so one learning rate suits both blocks."""
        self.image_mean.copy_(mean)
        # The minimum keeps a feature that is almost constant in training from dominating at test time.
        min_std = max(0.1 * float(std.mean()), 1e-3)
        self.image_scale.copy_(1 / (math.sqrt(len(mean)) * std.clamp_min(min_std)))

    def forward(self, words: Tensor, images: Tensor | None) -> Tensor:
        """words: [batch, width], each at most once. images: [batch, image_size]. Returns [batch, answers]."""
        logits: Tensor = self.bias
        if self.word_weights is not None:
            logits = logits + self._sum_rows(words, self.word_weights)
        if self.image_weights is not None and images is not None:
            logits = logits + ((images - self.image_mean) * self.image_scale) @ self.image_weights
        return logits

    def _sum_rows(self, words: Tensor, weights: Tensor) -> Tensor:
        if words.device.type != "cpu":
            return nn.functional.embedding_bag(words, weights, mode="sum", padding_idx=PADDING)
        is_word = words != PADDING
        lengths, ids = is_word.sum(1), words[is_word]
        if self.training:  # a sparse gradient, since a batch contains few of the words
            unique_ids, ids = ids.unique(return_inverse=True)
            weights = nn.functional.embedding(unique_ids, weights, sparse=True)
        return nn.functional.embedding_bag(ids, weights, lengths.cumsum(0) - lengths, mode="sum")


class RowwiseAdam(torch.optim.Adam):
    """Adam that also accepts a sparse gradient, in a parameter group without momentum.

    Without momentum, a row with no gradient is unchanged and its second moment only decays. The decay is applied
    lazily at the row's next update, which gives the same result as dense Adam.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (weights,) = group["params"]
            if weights.grad is not None and weights.grad.is_sparse:
                self._step_rows(weights, weights.grad.coalesce(), group)
                weights.grad = None
            elif (state := self.state.get(weights)) and "exp_avg" not in state:  # resumed on another device
                state["exp_avg"] = torch.zeros_like(weights)
        super().step()

    def _step_rows(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, decay = self.state[weights], group["betas"][1]
        if not state:
            state.update(step=torch.zeros(()), exp_avg_sq=torch.zeros_like(weights))
        if "visited" not in state:
            state.pop("exp_avg", None)
            state["visited"] = state["step"].expand(len(weights)).clone()  # each row's last step
        step, rows, values = state["step"].add_(1), gradient.indices()[0], gradient.values()
        squares = state["exp_avg_sq"].index_select(0, rows).mul_((decay ** (step - state["visited"][rows]))[:, None])
        state["exp_avg_sq"].index_copy_(0, rows, squares.addcmul_(values, values, value=1 - decay))
        state["visited"][rows] = step
        correction = math.sqrt(1 - decay ** float(step))
        values.div_(squares.sqrt_().add_(group["eps"] * correction))
        weights.index_add_(0, rows, values, alpha=-float(group["lr"]) * correction)


class BagRecipe(Classifier):
    """`bow`."""

    uses_images: ClassVar[bool] = False
    epochs = 12  # on a small dataset, the dev score plateaus after five or six
    learning_rate = 1e-2
    relative_cost = 1
    train_columns = ("question_words", "answer")

    def encode_questions(self, rows: pa.Table) -> Questions:
        """Encode each question as its distinct in-vocabulary words."""
        ids, lengths = encode_words(rows["question_words"], self.vocabulary.words)
        pairs = np.sort((np.repeat(np.arange(len(rows)), lengths) * self.word_id_count + ids)[ids != UNKNOWN])
        questions, ids = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], self.word_id_count)
        return Questions.from_ids(ids, np.bincount(questions, minlength=len(rows)))

    def build(self, image_shape: tuple[int, ...] | None) -> LinearVqa:
        image_size = image_shape[0] if image_shape else 0
        return LinearVqa(words=self.word_id_count, image_size=image_size, answers=len(self.vocabulary.answers))

    def initialize(self, network: LinearVqa, train: Examples) -> None:
        if train.features is not None:
            network.standardize(*train.features.compute_moments(train.images.unique()))
        # Start from the answers' frequencies, which the bias would take many steps to learn.
        counts = torch.bincount(train.answers[train.answers >= 0], minlength=len(network.bias))
        network.bias.data.copy_((counts / counts.sum()).log())

    def get_word_weights(self, network: LinearVqa) -> nn.Parameter | None:
        return network.word_weights

    def create_optimizer(self, network: LinearVqa) -> torch.optim.Optimizer:
        groups = [
            {"params": [weights], "betas": (0.0 if weights is network.word_weights else 0.9, 0.999)}
            for weights in network.parameters()
        ]
        return RowwiseAdam(groups, self.spec.learning_rate, fused=True)

    def get_learning_rate_factor(self, step: int, steps_per_epoch: int) -> float:
        """Decay slowly: negligibly on a small dataset, and enough to reduce gradient noise on a large one."""
        return (1 + step / 1000) ** -0.5


class BagAndImageRecipe(BagRecipe):
    """`bow_resnet`."""

    image_encoder = RESNET18
    uses_images = True


class ImageRecipe(BagAndImageRecipe):
    """`img`."""

    @property
    def word_id_count(self) -> int:
        return 0

    def encode_questions(self, rows: pa.Table) -> Questions:
        return Questions.from_ids(np.empty(0, np.int32), np.zeros(len(rows), np.int32))
