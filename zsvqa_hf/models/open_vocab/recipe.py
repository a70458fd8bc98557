"""The recipe of `open_vocab`."""

import math
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from zsvqa_hf.encoders import region_encoder
from zsvqa_hf.encoders.image_encoder import ImageEncoder
from zsvqa_hf.encoders.pretrained import Pretrained, resolve_model_name
from zsvqa_hf.encoders.text_encoder import MINILM, LanguageModel, TextEncoder
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import copy_files
from zsvqa_hf.models.candidates import resolve_answers_option, select_new_answers
from zsvqa_hf.models.classifier import Batch, Classifier, Examples, Questions, encode_words, sort_by_frequency
from zsvqa_hf.models.open_vocab.lexicon import Lexicon, list_general_words
from zsvqa_hf.models.open_vocab.network import OpenVocabVqa
from zsvqa_hf.runs import LEXICON_NAME, RunSpec, Vocabulary
from zsvqa_hf.specs.training import ModelOptions

SIGLIP = "google/siglip-base-patch16-224"
FLAN_T5 = "google/flan-t5-base"
UNSEEN_BIAS = 2.0  # on the COCO subset's validation split, nearly doubles unseen-answer accuracy at equal A-MPT

_PROMPT = "Question about a photo: {}? Short answer:"
_WEIGHT_DECAY_EPOCHS = 3  # the time constant of weight decay, so that more data is regularized less


class OpenVocabRecipe(Classifier):
    image_encoder = SIGLIP
    epochs = 6  # on a small dataset, the dev score plateaus after three or four
    learning_rate = 1e-3
    options = ("text_encoder", "language_model", "answers", "unseen_bias")
    lexicon: Lexicon

    def __init__(self, spec: RunSpec, run_directory: Path | None = None, *, fp32: bool = False) -> None:
        super().__init__(spec, run_directory, fp32=fp32)
        assert self.encoder
        self.text_encoder = TextEncoder(self._open_pretrained("text_encoder", "a transformers model of text"))
        self.language_model = LanguageModel(
            self._open_pretrained("language_model", "an encoder-decoder language model")
        )
        self.text_models = {"text_encoder": self.text_encoder, "language_model": self.language_model}
        self._image_model = Pretrained.open(self.encoder.name, hint=region_encoder.ENCODER_HINT)

    @classmethod
    def resolve_options(cls, options: ModelOptions) -> dict[str, Any]:
        return {
            "text_encoder": resolve_model_name(options.text_encoder or MINILM),
            "language_model": resolve_model_name(options.language_model or FLAN_T5),
            "answers": resolve_answers_option(options.answers),
            "unseen_bias": UNSEEN_BIAS if options.unseen_bias is None else float(options.unseen_bias),
        }

    @classmethod
    def get_default_batch_size(cls, row_count: int) -> int:
        return super().get_default_batch_size(row_count // 2)

    def open_encoder(self, name: str) -> ImageEncoder:
        return region_encoder.open_region_encoder(name)

    def get_fingerprints(self) -> dict[str, str]:
        return super().get_fingerprints() | {
            option: model.pretrained.fingerprint for option, model in self.text_models.items()
        }

    def prepare(self, train: pa.Table) -> None:
        """The candidates come from these rows and from a tokenizer or `answers=`. Only `all` reads another split."""
        text, language = self.text_encoder, self.language_model
        tower = TextEncoder(self._image_model) if self._image_model.is_dual_encoder else None
        for model in filter(None, (text, language, tower)):
            model.embed(["a test"])  # a model of the wrong architecture must fail before the slow embedding
        general = list_general_words((tower or text).tokenizer)
        listed = self.listed_answers or general
        answers, words = sort_by_frequency(train["answer"]), sort_by_frequency(pc.list_flatten(train["question_words"]))
        self.vocabulary = Vocabulary(words=words, answers=answers, extra_answers=select_new_answers(listed, answers))
        self.lexicon = Lexicon.embed(self._list_entries(), general, text, tower, language)

    def load(self, directory: Path) -> None:
        super().load(directory)
        self.lexicon = Lexicon.load(directory / LEXICON_NAME, len(self._list_entries()))

    def save(self, directory: Path, network: nn.Module) -> None:
        super().save(directory, network)
        self.lexicon.save(directory / LEXICON_NAME)
        for option, model in self.text_models.items():
            copy_files(model.pretrained.local_files, directory / option)

    def encode_questions(self, rows: pa.Table) -> Questions:
        """The text encoder reads the whole question, so a word that the lexicon lacks still counts."""
        distinct = rows["question"].unique()
        indices = torch.tensor(pc.index_in(rows["question"], distinct).to_numpy())
        texts = distinct.to_pylist()
        prompts = [_PROMPT.format(text.lower().strip().rstrip("? ")) for text in texts]
        extras = self.text_encoder.embed(texts)[indices], self.language_model.embed(prompts)[indices]
        return Questions.from_ids(*encode_words(rows["question_words"], self._list_entries()), extras)

    def build(self, image_shape: tuple[int, ...] | None) -> OpenVocabVqa:
        assert image_shape is not None
        network = OpenVocabVqa(
            self.lexicon,
            image_shape,
            trained_count=len(self.vocabulary.answers),
            candidate_count=len(self.vocabulary.candidates),
            unseen_bias=self.spec.options["unseen_bias"],
        )
        for option, model in self.text_models.items():  # the weights are valid only with these frozen models
            fingerprint = bytes.fromhex(model.pretrained.fingerprint)
            network.register_buffer(option, torch.tensor(list(fingerprint), dtype=torch.uint8))
        return network

    def load_weights(self, network: nn.Module, weights: dict[str, Tensor]) -> None:
        for option, model in self.text_models.items():
            if option in weights and not weights[option].cpu().equal(network.get_buffer(option).cpu()):
                raise ZsvqaError(
                    f"{model.pretrained.name} is not the {option.replace('_', ' ')} that this run was trained with: "
                    "its files have changed. Restore them, or train again into a new directory."
                )
        super().load_weights(network, weights)

    def initialize(self, network: OpenVocabVqa, train: Examples) -> None:
        assert train.features is not None
        network.image_mean.copy_(train.features.compute_moments(train.images.unique())[0])
        network.sentence_mean.copy_(train.questions.extras[0].mean(0, dtype=torch.float32))
        network.language.guess_mean.copy_(train.questions.extras[1].mean(0, dtype=torch.float32))
        network.counts.copy_(torch.bincount(train.answers, minlength=network.trained_count))

    def compute_loss(self, network: Any, batch: Batch) -> Tensor:
        return network.compute_loss(*batch.inputs, batch.answers)

    def create_optimizer(self, network: OpenVocabVqa) -> torch.optim.Optimizer:
        """Use a higher learning rate for the few weights that all questions share, which cannot overfit."""
        shared = [network.gates.bias, *network.word_attention.parameters(), *network.match.parameters()]
        remaining = [weights for weights in network.parameters() if all(weights is not other for other in shared)]
        rate = self.spec.learning_rate
        steps = _WEIGHT_DECAY_EPOCHS * math.ceil(float(network.counts.sum()) / self.spec.batch_size)
        groups = [{"params": remaining, "lr": rate}, {"params": shared, "lr": 3 * rate}]
        return torch.optim.AdamW(groups, weight_decay=1 / (rate * max(steps, 100)), fused=True)

    def get_learning_rate_factor(self, step: int, steps_per_epoch: int) -> float:
        return max(0.65 ** (step / steps_per_epoch), 0.05)

    def _open_pretrained(self, option: str, description: str) -> Pretrained:
        hint = f"Pass as `{option}=` {description} with safetensors weights, on the Hub or in a directory."
        return Pretrained.open(self.locate_frozen_model(option, self.spec.options[option]), hint=hint)

    def _list_entries(self) -> list[str]:
        """Return the lexicon's entries: the candidates, then the other words of the training questions."""
        return list(dict.fromkeys(self.vocabulary.candidates + self.vocabulary.words))
