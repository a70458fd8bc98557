"""`lstm_vgg`: the deeper LSTM with normalised image features of Lu et al. (2015)."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from zsvqa_hf.encoders.pretrained import VGG19
from zsvqa_hf.models.classifier import PADDING, UNKNOWN, Classifier
from zsvqa_hf.runtime.devices import is_cpu_lstm_autocast_unsupported

EMBEDDING_SIZE = 200
HIDDEN_SIZE = 512
LAYERS = 2
JOINT_SIZE = 1024
MAX_GRADIENT = 10.0
_MIN_STEPS = 2000  # on a small dataset, the dev score improves for about this many steps

_FLAG_CHANNELS = 8  # one is sufficient; eight keep the input size aligned for tensor cores
_CLOSED_GATE = -1e4  # a gate's input at which its sigmoid is exactly zero, in 16 bits too


class LstmVqa(nn.Module):
    def __init__(self, *, words: int, image_size: int, answers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, EMBEDDING_SIZE, padding_idx=PADDING)
        self.lstm = PaddedLstm(EMBEDDING_SIZE, HIDDEN_SIZE, LAYERS)
        self.question_layer = nn.Linear(2 * LAYERS * HIDDEN_SIZE, JOINT_SIZE)
        self.image_layer = nn.Linear(image_size, JOINT_SIZE)
        self.answer_layer = nn.Linear(JOINT_SIZE, answers)
        # The default initialization assumes unit-variance inputs, but these have unit norm.
        nn.init.normal_(self.image_layer.weight, std=0.5)
        # No training word is unknown, so this row is never updated. Zero makes it neutral.
        self.embedding.weight.data[UNKNOWN] = 0

    def forward(self, words: Tensor, images: Tensor) -> Tensor:
        """words: [batch, width], padded on the left. images: [batch, image_size]. Returns [batch, answers]."""
        embedded = self._apply_dropout(self.embedding(words)).tanh()  # [batch, width, 200]
        question = self.lstm(embedded, words == PADDING)  # [batch, 2048]
        question = self.question_layer(self._apply_dropout(question)).tanh()  # [batch, 1024]
        image = self.image_layer(self._apply_dropout(nn.functional.normalize(images))).tanh()  # [batch, 1024]
        return self.answer_layer(self._apply_dropout(question * image))

    def _apply_dropout(self, values: Tensor) -> Tensor:
        return apply_half_dropout(values) if self.training else values


class PaddedLstm(nn.Module):
    """A stacked LSTM that ignores left padding, without packed sequences and their dynamic shapes.

    Each layer has extra inputs that flag padding, with weights that close its input gate. The cell state and the
    output then remain zero. A closed gate has zero gradient, so those weights are never updated.
    """

    def __init__(self, input_size: int, hidden_size: int, layers: int) -> None:
        super().__init__()
        sizes = [input_size] + [hidden_size] * (layers - 1)
        self.layers = nn.ModuleList(nn.LSTM(size + _FLAG_CHANNELS, hidden_size) for size in sizes)
        for name, weights in self.named_parameters():
            if "weight_ih" in name:
                weights.data[:hidden_size, -_FLAG_CHANNELS:] = _CLOSED_GATE  # the input gate's rows come first

    def forward(self, inputs: Tensor, padding: Tensor) -> Tensor:
        """inputs: [batch, width, input_size]. padding: [batch, width]. Returns the last cell and hidden states."""
        if inputs.device.type != "cpu":
            return self._compute_final_states(inputs, padding)
        # On a CPU every padded step costs time, so rows are bucketed by length.
        pad_counts, order = padding.sum(1).clamp_max(padding.shape[1] - 1).sort(stable=True)
        groups = max(1, round(math.sqrt(len(order) / 8)))  # more groups have less padding, but smaller matrix products
        parts = zip(inputs.index_select(0, order).chunk(groups), padding[order].chunk(groups), pad_counts.chunk(groups))  # noqa: B905
        states = [self._compute_final_states(rows[:, pad[0] :], flags[:, pad[0] :]) for rows, flags, pad in parts]
        return torch.cat(states).index_select(0, order.argsort())

    def _compute_final_states(self, inputs: Tensor, padding: Tensor) -> Tensor:
        outputs, states = inputs.transpose(0, 1), []
        flags = padding.T[..., None].expand(-1, -1, _FLAG_CHANNELS)
        for layer in self.layers:
            outputs, hidden, cell = _run_layer(layer, torch.cat([outputs, flags.to(outputs.dtype)], 2))
            states += [cell[0], hidden[0]]
        return torch.cat(states, 1)


def _run_layer(layer: Any, inputs: Tensor) -> tuple[Tensor, ...]:
    """Return an `nn.LSTM`'s outputs, final hidden state and final cell state."""
    if inputs.is_cpu and is_cpu_lstm_autocast_unsupported():
        with torch.autocast("cpu", enabled=False):  # fp32 is several times faster than an emulated 16-bit LSTM
            return _run_layer(layer, inputs.float())
    if not (inputs.is_cuda and torch.is_autocast_enabled("cuda")):
        outputs, states = layer(inputs)
        return outputs, *states
    # Autocast would run cuDNN's LSTM in float16 whatever was asked, and under bf16 nothing scales its gradients.
    dtype = torch.get_autocast_dtype("cuda")
    weights = [tensor.to(dtype) for tensor in layer.all_weights[0]]
    zeros = inputs.new_zeros((1, inputs.shape[1], layer.hidden_size), dtype=dtype)
    with torch.autocast("cuda", enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        return torch.lstm(inputs.to(dtype), (zeros, zeros), weights, True, 1, 0.0, layer.training, False, False)


def apply_half_dropout(values: Tensor) -> Tensor:
    """Dropout with probability 0.5. A CPU draws random numbers slowly, so there each draw serves eight values."""
    if values.device.type != "cpu":
        return nn.functional.dropout(values, 0.5)
    random_bytes = torch.empty(values.numel() // 8 + 1, dtype=torch.int64).random_().view(torch.uint8)
    return values * (random_bytes[: values.numel()] & 2).view(values.shape).to(values.dtype)


class ClampedRmsprop(torch.optim.RMSprop):
    """The paper's optimiser in two passes over the weights, where torch's takes seven.

    RMSprop is Adam without momentum, long after its bias correction has faded. So Adam's fused kernel computes it.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = [tensor for tensor in group["params"] if tensor.grad is not None]
        gradients = [tensor.grad.clamp_(-MAX_GRADIENT, MAX_GRADIENT) for tensor in weights]
        for tensor in weights:
            if not self.state[tensor]:
                self.state[tensor].update(step=torch.zeros(()), square_avg=torch.zeros_like(tensor))
        squares = [self.state[tensor]["square_avg"] for tensor in weights]
        late_steps = list(torch.full((len(weights),), 1e6, device=weights[0].device))
        options = {"beta1": 0.0, "beta2": group["alpha"], "lr": group["lr"], "eps": group["eps"], "weight_decay": 0.0}
        adam(
            weights, gradients, gradients, squares, [], late_steps, fused=True, amsgrad=False, maximize=False, **options
        )


class LstmRecipe(Classifier):
    image_encoder = VGG19
    epochs = 20
    learning_rate = 3e-4  # the paper's
    # On a CPU (benchmarks/data_parallel.py). On a GPU, several processes would lose the CUDA graphs.
    gains_from_data_parallelism = not torch.cuda.is_available()
    train_columns = ("question_words", "answer")

    @classmethod
    def get_default_epochs(cls, row_count: int) -> int:
        return max(
            cls.epochs, min(2 * cls.epochs, round(_MIN_STEPS * cls.get_default_batch_size(row_count) / row_count))
        )

    def build(self, image_shape: tuple[int, ...] | None) -> LstmVqa:
        assert image_shape is not None
        return LstmVqa(words=self.word_id_count, image_size=image_shape[0], answers=len(self.vocabulary.answers))

    def create_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        return ClampedRmsprop(network.parameters(), self.spec.learning_rate)

    def get_learning_rate_factor(self, step: int, steps_per_epoch: int) -> float:
        return 0.3 ** (step / 50_000)
