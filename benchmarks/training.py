"""Training speed at batch 500, against cached features behind a `DataLoader` in fp32.

The questions and the vocabularies are those of the synthetic TDIUC-size corpus, and the image features are random.
"""

import os
import sys
import time
from collections.abc import Iterator
from itertools import islice

import corpus
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from accelerate import Accelerator
from harness import ROOT, Throughput, check_throughputs, time_call
from torch import Tensor, nn

from zsvqa_hf.encoders.image_features import ImageFeatures
from zsvqa_hf.models import MODELS
from zsvqa_hf.models.classifier import Classifier, Examples
from zsvqa_hf.models.recipe import PAPER_BATCH_SIZE
from zsvqa_hf.runs import Epoch, RunSpec
from zsvqa_hf.runtime.accelerator import start_accelerator
from zsvqa_hf.training.checkpoint import TrainingState
from zsvqa_hf.training.cuda_graphs import GraphedStep
from zsvqa_hf.training.loop import train_epoch
from zsvqa_hf.training.steps import Step

sys.path.append(str(ROOT / "tests"))
from support.reference_models import ReferenceLinear, ReferenceLstm, make_dense_bag

IMAGE_SIZES = {"bow_resnet": 512, "lstm_vgg": 4096}
TARGETS = {"cpu": {"bow_resnet": 2, "lstm_vgg": 1}, "cuda": {"bow_resnet": 12, "lstm_vgg": 4.3}}
STEPS = {"cpu": {"bow_resnet": 40, "lstm_vgg": 12}, "cuda": {"bow_resnet": 2000, "lstm_vgg": 1000}}


class ReferenceDataset(torch.utils.data.Dataset):
    def __init__(self, examples: Examples, features: np.ndarray, bag_size: int | None) -> None:
        self.words, self.spans = examples.questions.words.cpu().long(), examples.questions.spans.tolist()
        self.images, self.answers = examples.images.tolist(), examples.answers.tolist()
        self.features, self.bag_size = torch.from_numpy(features).float(), bag_size
        self.width = int(examples.questions.lengths.max())

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, row: int) -> tuple[Tensor | int, ...]:
        ids, image = self.words[slice(*self.spans[row])], self.features[self.images[row]]
        if self.bag_size:
            return make_dense_bag(ids, self.bag_size), image, self.answers[row]
        return nn.functional.pad(ids, (0, self.width - len(ids))), len(ids), image, self.answers[row]


def time_reference_epoch(
    model: str, recipe: Classifier, examples: Examples, features: np.ndarray, device: torch.device
) -> float:
    sizes = len(recipe.vocabulary.words) + 2, features.shape[1], len(recipe.vocabulary.answers)
    is_lstm, on_gpu = model == "lstm_vgg", device.type == "cuda"
    network = (ReferenceLstm if is_lstm else ReferenceLinear)(*sizes).to(device)
    optimizer = recipe.create_optimizer(network) if is_lstm else torch.optim.Adam(network.parameters(), fused=True)
    loader = torch.utils.data.DataLoader(
        ReferenceDataset(examples, features, None if is_lstm else sizes[0]),
        PAPER_BATCH_SIZE,
        shuffle=True,
        num_workers=min(8, os.cpu_count() or 1),
        pin_memory=on_gpu,
        persistent_workers=True,
    )

    def run_epoch(steps: int | None = None) -> None:
        for *inputs, answers in islice(loader, steps):
            # The lengths of packed sequences stay on the host.
            inputs = [tensor.to(device, non_blocking=True) if tensor.dim() > 1 else tensor for tensor in inputs]
            loss = nn.functional.cross_entropy(network(*inputs), answers.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()

    run_epoch(2)
    return time_call(run_epoch, repeats=2)


def time_epoch(recipe: Classifier, examples: Examples, accelerator: Accelerator) -> float:
    """Time `train_epoch`, without evaluation or checkpoints. The first epoch warms up and captures the graphs."""
    network = recipe.build(examples.features.shape).to(accelerator.device)
    step = Step(network, recipe, examples, accelerator)
    state = TrainingState(recipe, network, step.optimizer)
    run_step = GraphedStep(step) if accelerator.device.type == "cuda" else step
    end_times = []
    for epoch in range(1, recipe.spec.epochs + 1):
        list(train_epoch(state, run_step))
        state.progress.finish_epoch(Epoch(epoch=epoch, loss=0, accuracy=0, arithmetic_mpt=0))
        end_times.append(time.perf_counter())
    return float(np.diff(end_times).min())


def measure_throughputs(scale: float = 1) -> Iterator[Throughput]:
    accelerator, rng, generated = start_accelerator(), np.random.default_rng(0), corpus.generate(scale)
    device = accelerator.device
    words = pc.split_pattern(pc.utf8_lower(pc.utf8_rtrim(pa.array(generated.question, pa.string()), "?")), " ")
    train = pa.table({"question_words": words, "answer": pa.array(generated.answer, pa.string())})
    for model, steps in STEPS[device.type].items():
        schedule = {"epochs": 3, "batch_size": PAPER_BATCH_SIZE, "learning_rate": 3e-4}
        recipe = MODELS[model](RunSpec(model=model, config="standard", seed=0, image_encoder=None, **schedule))
        recipe.prepare(train)
        row_indices = rng.integers(len(train), size=max(1, round(scale * steps)) * PAPER_BATCH_SIZE)
        image_ids, images = np.unique(generated.image_id[row_indices], return_inverse=True)
        stored = rng.random((len(image_ids), IMAGE_SIZES[model]), np.float32).astype(np.float16)
        features = ImageFeatures(stored.__getitem__, len(stored), device)
        examples = recipe.make_examples(train.take(row_indices), features, images, device)
        optimized, baseline = (
            time_epoch(recipe, examples, accelerator),
            time_reference_epoch(model, recipe, examples, stored, device),
        )
        workload = f"`{model}` training, questions per second"
        yield Throughput(
            workload, len(row_indices) / optimized, len(row_indices) / baseline, TARGETS[device.type][model]
        )


if __name__ == "__main__":
    check_throughputs(measure_throughputs())
