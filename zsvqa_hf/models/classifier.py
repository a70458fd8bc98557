"""The vocabulary, batches and loss of the models that classify over a list of answers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.encoders.image_encoder import ImageEncoder
from zsvqa_hf.encoders.image_features import ImageFeatures, encode_images
from zsvqa_hf.encoders.timm_encoder import open_timm_encoder
from zsvqa_hf.io.files import copy_files
from zsvqa_hf.io.images import ImageInput
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import write_json
from zsvqa_hf.models.candidates import read_listed_answers
from zsvqa_hf.models.recipe import Answers, Recipe
from zsvqa_hf.runs import ENCODER_DIRECTORY, MAX_ANSWERS, VOCABULARY_NAME, Run, RunSpec, Vocabulary
from zsvqa_hf.runtime.devices import disable_tf32

logger = logging.getLogger(__name__)

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2  # word ids
NO_ANSWER = -100  # the label of a reference outside the vocabulary; cross-entropy ignores it
MAX_QUESTION_WORDS = 100  # longer questions are truncated, because a batch is padded to its longest one
_PREDICTION_BATCH_SIZE = 512


@dataclass(frozen=True)
class Questions:
    """The concatenated word ids of all questions, stored without padding."""

    words: Tensor  # [1 + all words], int32; the first is PADDING
    spans: Tensor  # [questions, 2]: where each starts and ends in `words`
    lengths: np.ndarray
    extras: tuple[Tensor, ...] = ()  # each [questions, ...]: further inputs of the network

    @classmethod
    def from_ids(cls, ids: np.ndarray, lengths: np.ndarray, extras: tuple[Tensor, ...] = ()) -> Self:
        starts = 1 + np.cumsum(lengths, dtype=np.int64) - lengths
        words, lengths = np.concatenate([[PADDING], ids], dtype=np.int32), np.minimum(lengths, MAX_QUESTION_WORDS)
        return cls(torch.from_numpy(words), torch.from_numpy(np.stack([starts, starts + lengths], 1)), lengths, extras)

    def to(self, device: torch.device) -> Self:
        extras = tuple(extra.to(device) for extra in self.extras)
        return replace(self, words=self.words.to(device), spans=self.spans.to(device), extras=extras)

    def pad(self, rows: Tensor, width: int) -> Tensor:
        """Return the word ids of `rows` as [rows, width], padded on the left."""
        spans = self.spans.index_select(0, rows)
        indices = spans[:, 1:] + torch.arange(-width, 0, device=rows.device)
        return self.words.index_select(0, (indices * (indices >= spans[:, :1])).flatten()).view(-1, width).long()


class Batch(NamedTuple):
    inputs: tuple[Any, ...]  # the network's arguments: the words, the images' features, and the questions' extras
    answers: Tensor


@dataclass(frozen=True)
class Examples:
    """Rows as tensors on the device, so that making a batch takes no Python for each row."""

    questions: Questions
    answers: Tensor  # [rows]: indices into the vocabulary's candidates
    features: ImageFeatures | None
    images: Tensor  # [rows]: indices into `features`

    @property
    def lengths(self) -> np.ndarray:
        return self.questions.lengths

    def get_batch(self, rows: Tensor, width: int) -> Batch:
        images = None if self.features is None else self.features.take(self.images.index_select(0, rows))
        extras = (extra.index_select(0, rows) for extra in self.questions.extras)
        return Batch((self.questions.pad(rows, width), images, *extras), self.answers.index_select(0, rows))


class Classifier(Recipe):
    """A network from `Batch.inputs` to logits, [rows, candidates]. By default it knows only training's words."""

    supports_cuda_graphs = True
    vocabulary: Vocabulary
    listed_answers: list[str] | None = None  # of the option `answers`
    reference_type = "single"

    def __init__(self, spec: RunSpec, run_directory: Path | None = None, *, fp32: bool = False) -> None:
        super().__init__(spec, run_directory, fp32=fp32)
        name = spec.image_encoder
        self.encoder = self.open_encoder(self.locate_frozen_model(ENCODER_DIRECTORY, name)) if name else None

    def open_encoder(self, name: str) -> ImageEncoder:
        return open_timm_encoder(name)

    def get_fingerprints(self) -> dict[str, str]:
        return {"image_encoder": self.encoder.fingerprint} if self.encoder else {}

    def read_dataset(self, prepared: Prepared) -> None:
        self.listed_answers, self.reference_type = read_listed_answers(self.spec, prepared), prepared.reference_type

    def prepare(self, train: pa.Table) -> None:
        answers = sort_by_frequency(train["answer"])
        if len(answers) > MAX_ANSWERS:
            logger.info("Of %d training answers, the model learns the %d most frequent.", len(answers), MAX_ANSWERS)
        words = sort_by_frequency(pc.list_flatten(train["question_words"]))
        self.vocabulary = Vocabulary(words=words, answers=answers[:MAX_ANSWERS])

    def count_capped_answers(self, train: pa.Table, rows: pa.Table) -> int:
        capped = set(pc.unique(train["answer"]).to_pylist()).difference(self.vocabulary.candidates)
        return len(rows["answer"].filter(pc.is_in(rows["answer"], pa.array(capped, pa.string()))))

    def load(self, directory: Path) -> None:
        self.vocabulary = Run.open(directory).read_vocabulary()

    def save(self, directory: Path, network: nn.Module) -> None:
        write_json(directory / VOCABULARY_NAME, self.vocabulary)
        copy_files(self.encoder.files if self.encoder else (), directory / ENCODER_DIRECTORY)

    @property
    def word_id_count(self) -> int:
        return FIRST_WORD + len(self.vocabulary.words)

    def encode_questions(self, rows: pa.Table) -> Questions:
        """Encode the network's text inputs from the columns `question` and `question_words`."""
        return Questions.from_ids(*encode_words(rows["question_words"], self.vocabulary.words))

    def encode_images(
        self, paths: Sequence[str], device: torch.device, gpu_decoding: bool | None = None
    ) -> ImageFeatures:
        assert self.encoder
        return encode_images(self.encoder, paths, device, gpu_decoding=gpu_decoding)

    def make_examples(
        self, rows: pa.Table, image_features: ImageFeatures | None, image_indices: np.ndarray, device: torch.device
    ) -> Any:
        labels = pc.index_in(rows["answer"], pa.array(self.vocabulary.candidates, pa.string())).fill_null(NO_ANSWER)
        answers, images = (torch.from_numpy(np.asarray(values).astype(np.int64)) for values in (labels, image_indices))
        return Examples(self.encode_questions(rows).to(device), answers.to(device), image_features, images.to(device))

    def compute_loss(self, network: Any, batch: Batch) -> Tensor:
        logits = self.compute_logits(network, batch.inputs)
        return nn.functional.cross_entropy(logits, batch.answers, ignore_index=NO_ANSWER, reduction="sum")

    def compute_logits(self, network: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        return network(*inputs)

    def predict(self, network: nn.Module, examples: Examples, rows: np.ndarray) -> Answers:
        """Predict in fp32, so that a run gives the same predictions on every device."""
        order = np.argsort(examples.lengths[rows], kind="stable")  # minimizes padding
        ordered = torch.from_numpy(rows[order]).to(examples.answers.device)
        labels = torch.empty_like(ordered)
        with disable_tf32():
            for start in show_progress(range(0, len(rows), _PREDICTION_BATCH_SIZE), label="Answering", unit="batch"):
                batch = slice(start, start + _PREDICTION_BATCH_SIZE)
                width = int(examples.lengths[rows[order[batch]]].max(initial=1))
                labels[batch] = (
                    self.compute_logits(network, examples.get_batch(ordered[batch], width).inputs).max(1).indices
                )
        return Answers(np.array(self.vocabulary.candidates, object)[labels.cpu().numpy()[np.argsort(order)]].tolist())

    def compute_probabilities(self, network: nn.Module, image: ImageInput, row: pa.Table) -> np.ndarray:
        """Return the probability of each candidate answer to the single question in `row`."""
        device = next(network.parameters()).device
        images = self.encoder.encode(self.encoder.load_pixels(image)[None], device).float() if self.encoder else None
        questions = self.encode_questions(row).to(device)
        words = questions.pad(torch.zeros(1, dtype=torch.int64, device=device), int(questions.lengths.max(initial=1)))
        with torch.no_grad(), disable_tf32():
            return self.compute_logits(network, (words, images, *questions.extras))[0].softmax(0).cpu().numpy()


def sort_by_frequency(values: pa.ChunkedArray) -> list[str]:
    """Return the distinct values by descending frequency, with ties in alphabetical order."""
    counts = pa.Table.from_struct_array(pc.value_counts(values))
    return counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"].to_pylist()


def encode_words(question_words: pa.ChunkedArray, vocabulary: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated word ids and each question's length. `vocabulary[0]` has id `FIRST_WORD`."""
    indices = pc.index_in(pc.list_flatten(question_words), pa.array(vocabulary, pa.string()))
    ids = indices.fill_null(UNKNOWN - FIRST_WORD).to_numpy() + FIRST_WORD
    return ids, pc.list_value_length(question_words).to_numpy()
