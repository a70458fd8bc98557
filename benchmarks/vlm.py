"""VLM inference against batched `generate`, and VLM fine-tuning against a standard PEFT loop.

Model loading is excluded from both times. The feature cache starts empty, so image encoding is included. Packing is
also compared with our own unpacked path, in training with cached features.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from harness import TargetChecker, Throughput
from peft import LoraConfig, get_peft_model
from PIL import Image
from random_vlms import save_random_vlm
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor

from zsvqa_hf.models.vlm import MAX_QUESTIONS_PER_IMAGE, Examples, VlmRecipe
from zsvqa_hf.runs import RunSpec
from zsvqa_hf.runtime.accelerator import start_accelerator
from zsvqa_hf.runtime.devices import get_default_device, get_frozen_dtype
from zsvqa_hf.specs.training import ModelOptions
from zsvqa_hf.training.checkpoint import TrainingState
from zsvqa_hf.training.cuda_graphs import GraphedStep
from zsvqa_hf.training.loop import train_epoch
from zsvqa_hf.training.steps import Step
from zsvqa_hf.vlm.prompting import BATCH_SIZE, Generation

QUESTIONS = {
    "What color is the top left corner?": "red",
    "Is there a dog in the picture?": "no",
    "How many people are there?": "zero",
    "What is the man holding in his left hand?": "doesnotapply",
    "What room is this?": "living room",
    "Is it sunny?": "yes",
    "What sport is being played?": "tennis",
    "What is the table made of?": "wood",
    "What is to the right of the bus?": "tree",
    "Is the picture blurred?": "yes",
}
DEVICE = get_default_device()
Row = tuple[str, str, str]  # question, path, answer


def make_rows(directory: Path, count: int, questions_per_image: int) -> list[Row]:
    """Write new images of COCO's size, and return their questions in random order, as in a split."""
    rng, directory = np.random.default_rng(len(list(directory.iterdir()))), Path(tempfile.mkdtemp(dir=directory))
    for index in range(count // questions_per_image):
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((640, 480)).save(directory / f"{index}.jpg")
    pairs = list(QUESTIONS.items())
    rows = [
        (pairs[row % 10][0], str(directory / f"{row // questions_per_image}.jpg"), pairs[row % 10][1])
        for row in range(count)
    ]
    return [rows[row] for row in rng.permutation(count)]


class Reference:
    """The implementation of the `transformers` and PEFT tutorials."""

    def __init__(self, name: str, max_new_tokens: int = Generation().max_new_tokens, worker_count: int = 0) -> None:
        self.max_new_tokens, self.worker_count = max_new_tokens, worker_count
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=get_frozen_dtype(DEVICE)).to(DEVICE)
        self.processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, padding_side="left")

    def make_inputs(self, rows: list[Row], with_answer: bool) -> Any:
        chats = []
        for question, path, answer in rows:
            user_content = [
                {"type": "image", "path": path},
                {"type": "text", "text": Generation().format_prompt(question)},
            ]
            completion = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
            chats.append([{"role": "user", "content": user_content}, *([completion] if with_answer else [])])
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
        return self.processor.apply_chat_template(chats, add_generation_prompt=not with_answer, **options)

    def iter_inputs(self, rows: Any, batch_size: int, with_answer: bool) -> Iterable[Any]:
        collate = partial(self.make_inputs, with_answer=with_answer)
        loader = DataLoader(rows, batch_size, collate_fn=collate, num_workers=self.worker_count)
        return (inputs.to(DEVICE, self.model.dtype) for inputs in loader)

    def predict_answers(self, rows: list[Row], batch_size: int = BATCH_SIZE) -> list[str]:
        completions = []
        for inputs in self.iter_inputs(rows, batch_size, with_answer=False):
            output = self.model.generate(**inputs, max_new_tokens=self.max_new_tokens, do_sample=False)
            completions += self.processor.batch_decode(
                output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
        return [completion.strip() for completion in completions]

    def make_trainer(self, lora: LoraConfig) -> Callable[[list[Row]], None]:
        network = get_peft_model(self.model, lora).train()
        optimizer = torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], 3e-4)

        def train(rows: list[Row]) -> None:
            for inputs in self.iter_inputs(rows, BATCH_SIZE, with_answer=True):
                labels = inputs["input_ids"].clone()
                labels[:, :-3] = -100  # about the answer; the cost is the same for any mask
                with enable_autocast():
                    loss = network(**inputs, labels=labels, use_cache=False).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        return train


class Optimized:
    def __init__(self, name: str, max_new_tokens: int | None = None, *, is_packed: bool = True) -> None:
        options = VlmRecipe.resolve_options(ModelOptions(max_new_tokens=max_new_tokens))
        options["questions_per_image"] = MAX_QUESTIONS_PER_IMAGE if is_packed else 1
        schedule = {"seed": 0, "epochs": 1, "batch_size": BATCH_SIZE, "learning_rate": VlmRecipe.learning_rate}
        self.recipe = VlmRecipe(RunSpec(model=name, config="", image_encoder=None, options=options, **schedule))
        self.accelerator, self.batch_size = start_accelerator(), None if is_packed else BATCH_SIZE
        if not is_packed:
            self.recipe.vlm.packer = None

    def predict_answers(self, rows: list[Row]) -> list[str]:
        questions, paths, _ = zip(*rows, strict=True)
        steps = self.recipe.vlm.generate_distributed(questions, paths, self.accelerator, batch_size=self.batch_size)
        completions = {row: completion.text for step in steps for row, completion in step.items()}
        return [completions[row] for row in range(len(rows))]

    def make_trainer(self) -> Callable[[list[Row]], None]:
        """Return a function that trains one epoch as `zsvqa train` does, with the CUDA graphs of earlier calls."""
        self.network = self.recipe.build(None)
        step = Step(self.network, self.recipe, Examples(pa.table({})), self.accelerator)
        run_step = GraphedStep(step) if DEVICE.type == "cuda" else step

        def train(rows: list[Row]) -> None:
            questions, paths, answers = zip(*rows, strict=True)
            files, images = np.unique(paths, return_inverse=True)
            image_features = self.recipe.encode_images(files.tolist(), DEVICE)
            step.examples = run_step.examples = self.recipe.make_examples(
                pa.table({"question": questions, "answer": answers}), image_features, images, DEVICE
            )
            for _ in train_epoch(TrainingState(self.recipe, self.network, step.optimizer), run_step):
                pass

        return train


def enable_autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, get_frozen_dtype(DEVICE), enabled=get_frozen_dtype(DEVICE) != torch.float32)


def measure_time(
    workload: Callable[[list[Row]], Any], rows: list[Row], warm_up: list[Row], clock: Any
) -> tuple[float, Any]:
    workload(warm_up)
    start, result = clock(), workload(rows)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return clock() - start, result


def measure_throughputs(scale: float) -> Iterator[Throughput]:
    """Compare questions per second on models with random weights, at ten questions an image."""
    is_small = scale < 1
    row_count, batch_sizes = (20, [BATCH_SIZE]) if is_small else (1280, [16, 32, 64])
    worker_count = 0 if is_small else min(os.cpu_count() or 1, 12)
    for size in ["tiny"] if is_small else ["256M", "2B"]:
        with tempfile.TemporaryDirectory() as temporary, patch.dict(os.environ, ZSVQA_CACHE=f"{temporary}/cache"):
            directory = Path(temporary)
            name = save_random_vlm(directory / "model", size, [*QUESTIONS, *QUESTIONS.values(), Generation().prompt])
            # Random weights never generate an end token, so the limit is the length of a typical answer.
            reference, optimized = Reference(name, 4, worker_count), Optimized(name, 4)
            rows, warm_up = make_rows(directory, row_count, 10), make_rows(directory, 20, 10)

            def measure_rate(workload: Any, rows: list[Row] = rows, warm_up: list[Row] = warm_up) -> float:
                return len(rows) / measure_time(workload, rows, warm_up, time.perf_counter)[0]

            baseline = max(measure_rate(partial(reference.predict_answers, batch_size=count)) for count in batch_sizes)
            yield Throughput(f"{size} VLM, questions answered/s", measure_rate(optimized.predict_answers), baseline, 5)
            rows, warm_up = (make_rows(directory, max(row_count // divisor, 20), 10) for divisor in (2, 8))
            rate = measure_rate(optimized.make_trainer(), rows, warm_up)
            baseline = measure_rate(reference.make_trainer(optimized.network.peft_config["default"]), rows)
            yield Throughput(f"{size} VLM, questions trained/s", rate, baseline, 5)


def check_packing(checker: TargetChecker, name: str, directory: Path, row_count: int, clock: Any) -> None:
    """Compare with one sequence for each question, in batches of eight, at ten questions an image."""
    rows, warm_up = make_rows(directory, row_count, 10), make_rows(directory, 2, 2)
    models = Optimized(name), Optimized(name, is_packed=False)
    optimized, baseline = (measure_time(model.predict_answers, rows, warm_up, clock)[0] for model in models)
    checker.check_speedup(f"packing, answering {row_count}", optimized=optimized, baseline=baseline, target=1.4)
    models[0].recipe.encode_images(sorted({path for _, path, _ in rows}), DEVICE)
    optimized, baseline = (measure_time(model.make_trainer(), rows, warm_up, clock)[0] for model in models)
    checker.check_speedup(f"packing, training on {row_count}", optimized=optimized, baseline=baseline, target=2.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rows", type=int, default=20 if DEVICE.type == "cpu" else 400, help="a multiple of ten")
    parser.add_argument("--cpu-seconds", action="store_true", help="in place of wall time, on a busy machine")
    args, checker = parser.parse_args(), TargetChecker()
    clock = time.process_time if args.cpu_seconds else time.perf_counter
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        os.environ["ZSVQA_CACHE"] = str(directory / "cache")
        check_packing(checker, args.model, directory, 2 * args.rows, clock)
        reference, optimized = Reference(args.model), Optimized(args.model)

        def compare_times(
            workload: str, optimized: Any, reference: Any, questions_per_image: int, target: float
        ) -> tuple[Any, Any]:
            rows, warm_up = (
                make_rows(directory, args.rows, questions_per_image),
                make_rows(directory, 2, 2),
            )
            (optimized_time, optimized_result), (reference_time, reference_result) = (
                measure_time(w, rows, warm_up, clock) for w in (optimized, reference)
            )
            checker.check_speedup(
                f"{workload}, {questions_per_image} per image",
                optimized=optimized_time,
                baseline=reference_time,
                target=target,
            )
            return optimized_result, reference_result

        # With one question per image both do the same work, so the target allows for timing noise.
        for questions_per_image, target in (10, 4), (1, 0.95):
            completions = compare_times(
                f"answering {args.rows} questions",
                optimized.predict_answers,
                reference.predict_answers,
                questions_per_image,
                target,
            )
            print(f"       {sum(map(str.__eq__, *completions))} identical completions in {get_frozen_dtype(DEVICE)}")
        train = optimized.make_trainer()
        compare_times(
            f"training on {args.rows} questions",
            train,
            reference.make_trainer(optimized.network.peft_config["default"]),
            10,
            3,
        )
    checker.exit()


if __name__ == "__main__":
    main()
