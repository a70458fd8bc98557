"""`open_vocab`'s network.

A few thousand rows are too few to learn visual recognition. The network therefore scores answers by the frozen
encoder's image-text similarity, and mainly learns question-dependent gates that weight each score term.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zsvqa_hf.models.classifier import FIRST_WORD, PADDING
from zsvqa_hf.models.open_vocab.lexicon import Lexicon

HIDDEN_SIZE = 256
MAX_NEGATIVES = 2000  # the untrained answers that are sampled in one step
_COSINE_SCALE = 20  # brings a cosine between centred embeddings to about the size of a logit
_DROPOUT, _INPUT_DROPOUT = 0.3, 0.2  # of hidden layers, and of frozen embeddings

# Every gate starts at zero, so these constants set the initial weight and the scale of each term.
_SHARPNESS = 1.5  # of the attention over regions
_IMAGE_WEIGHT = 15  # the encoder's zero-shot similarity dominates initially
_QUESTION_WEIGHT = 5  # similarity to the question is weaker evidence than similarity to the image
_COPY_WEIGHT = 3  # occurrence in the question is weaker still
_TRAINED_IMAGE_WEIGHT = 50  # the training answers' cosines differ little, and must outweigh their frequencies
_TRAINED_ANSWER_WEIGHT = 0.3  # keeps the one free-form layer from overfitting a few thousand rows
_TYPICAL_REGION_MATCH, _TYPICAL_IMAGE_MATCH = 3, 2  # typical matches, which centre those inputs
_RANK_SCALE, _TYPICAL_RARITY = 100, 4  # rarity is log(1 + rank / scale), centred
_TYPICAL_LOG_PROBABILITY = -12  # of one token of the language model's vocabulary
_CONDITIONAL_GATE, _MARGINAL_GATE = (0.5, 0.3), (0.15, 0.2)  # (initial weight, scale)
_MASKED = -1e4  # a logit whose softmax is zero, in 16 bits too


class Gates(NamedTuple):
    """The question-dependent weight of each score term, each [batch, 1]."""

    sharpness: Tensor  # of the attention over regions
    global_image: Tensor  # the answer's similarity to the whole image
    region: Tensor  # to the attended region
    topic: Tensor  # to the question's topic words
    related: Tensor  # its textual similarity to the question
    rank: Tensor  # its rarity in English
    copy: Tensor  # its occurrence in the question
    trained_image: Tensor  # this and the next three apply only to training answers
    trained_region: Tensor
    frequency: Tensor
    trained: Tensor


class OpenVocabVqa(nn.Module):
    """The lexicon's entries start with the training answers, then come the other candidates, then question words."""

    visual: Tensor
    textual: Tensor
    rarity: Tensor
    counts: Tensor
    image_mean: Tensor
    sentence_mean: Tensor

    def __init__(
        self,
        lexicon: Lexicon,
        image_shape: tuple[int, ...],
        *,
        trained_count: int,
        candidate_count: int,
        unseen_bias: float,
    ) -> None:
        super().__init__()
        self.trained_count, self.candidate_count, self.unseen_bias = trained_count, candidate_count, unseen_bias
        visual_size, textual_size = image_shape[-1], lexicon.textual.shape[1]
        visual = F.pad(lexicon.visual, (0, visual_size - lexicon.visual.shape[1]))
        for name, table in ("visual", visual.float()), ("textual", lexicon.textual.float()):
            self.register_buffer(name, F.normalize(table - table.mean(0)), persistent=False)
        self.register_buffer("rarity", (lexicon.ranks / _RANK_SCALE).log1p() - _TYPICAL_RARITY, persistent=False)
        self.register_buffer("counts", torch.zeros(trained_count))  # of each answer in training
        self.register_buffer("image_mean", torch.zeros(image_shape))
        self.register_buffer("sentence_mean", torch.zeros(textual_size))

        self.question = nn.Linear(textual_size, HIDDEN_SIZE)
        self.gates = _init_zeros(nn.Linear(HIDDEN_SIZE, len(Gates._fields)))
        self.gates.bias.data[Gates._fields.index("frequency")] = 1
        self.word_attention = _init_zeros(nn.Linear(textual_size, 2))  # what to look for, and what the question names
        self.expected = _init_zeros(
            nn.Linear(HIDDEN_SIZE, visual_size + textual_size)
        )  # the answer, by the question alone
        self.image = nn.Linear(visual_size, HIDDEN_SIZE)
        self.match = nn.Linear(4, HIDDEN_SIZE)
        self.image_gate = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.trained_answer = _init_zeros(nn.Linear(HIDDEN_SIZE, textual_size))
        self.language = LanguagePrior(lexicon, HIDDEN_SIZE)

    def forward(self, words: Tensor, images: Tensor, sentences: Tensor, lm_states: Tensor) -> Tensor:
        """words: [batch, width]. images: [batch, 1 + regions, visual]. sentences: [batch, textual].

        lm_states: [batch, language model's features]. Returns [batch, candidates].
        """
        general, trained_scores, gates = self._compute_scores(
            words, images, sentences, lm_states, slice(self.candidate_count)
        )
        trained = general[:, : self.trained_count] + trained_scores + _compute_frequency_prior(gates, self.counts)
        return torch.cat([trained, general[:, self.trained_count :] + self.unseen_bias], 1)

    def compute_loss(
        self, words: Tensor, images: Tensor, sentences: Tensor, lm_states: Tensor, answers: Tensor
    ) -> Tensor:
        """Return the summed loss. Answers are held out in two ways, so the model learns to rank untrained ones."""
        untrained_count = self.candidate_count - self.trained_count
        negative_count = min(MAX_NEGATIVES, untrained_count)
        negatives = self.trained_count + torch.rand(untrained_count, device=answers.device).topk(negative_count).indices
        indices = torch.cat([torch.arange(self.trained_count, device=answers.device), negatives])
        general, trained_scores, gates = self._compute_scores(words, images, sentences, lm_states, indices)
        general = general + (indices >= self.trained_count) * math.log(max(untrained_count, 1) / max(negative_count, 1))

        # Each row is scored as if it were not in the training set. An answer that only it has is then untrained.
        counts = self.counts - (answers[:, None] == indices[: self.trained_count]).float()
        extra = (trained_scores + _compute_frequency_prior(gates, counts)) * (counts > 0)
        loss = F.cross_entropy(general + F.pad(extra, (0, negative_count)), answers, reduction="sum")
        # The general score must also rank every answer alone. Rare answers resemble unseen ones, so weigh more.
        weights = self.counts[answers].rsqrt() * self.counts.sum() / self.counts.sqrt().sum()
        return loss + (weights * F.cross_entropy(general, answers, reduction="none")).sum()

    def _compute_scores(
        self, words: Tensor, images: Tensor, sentences: Tensor, lm_states: Tensor, indices: Tensor | slice
    ) -> tuple[Tensor, Tensor, Gates]:
        """Return the general score of the candidates at `indices`, the training answers' score, and the gates."""
        images = F.normalize(images - self.image_mean, dim=2)
        global_image, regions = images[:, 0], images[:, 1:]  # [batch, visual], [batch, regions, visual]
        sentence = F.normalize(sentences.float() - self.sentence_mean)
        question = F.gelu(self.question(self._apply_dropout(sentence, _INPUT_DROPOUT) * math.sqrt(sentence.shape[1])))
        gates = Gates(*self.gates(self._apply_dropout(question)).float().split(1, 1))

        entries, in_vocabulary = (words - FIRST_WORD).clamp_min(0), (words >= FIRST_WORD)[..., None]
        attention = self.word_attention(_COSINE_SCALE * self.textual[entries] * in_vocabulary)  # [batch, width, 2]
        attention = attention.float().masked_fill((words == PADDING)[..., None], _MASKED).softmax(1)
        topics = F.normalize(
            attention.mT @ (self.visual[entries] * in_vocabulary), dim=2, eps=1e-4
        )  # [batch, 2, visual]
        matches = _COSINE_SCALE * topics @ images.mT  # [batch, 2, 1 + regions]
        region_attention = (matches[:, 0, 1:] * (_SHARPNESS + gates.sharpness)).softmax(1)
        region = F.normalize((region_attention[:, None] @ regions)[:, 0])

        visual, textual = self.expected(self._apply_dropout(question)).split(
            [global_image.shape[1], sentence.shape[1]], 1
        )
        visual = visual / 2 + _IMAGE_WEIGHT * (
            gates.global_image.exp() * global_image + gates.region.exp() * region / 2
        )
        visual, textual = (
            visual + _QUESTION_WEIGHT * gates.topic * topics[:, 1],
            textual + _QUESTION_WEIGHT * gates.related * sentence,
        )
        in_question = torch.zeros(len(words), FIRST_WORD + len(self.visual), device=words.device).scatter_(1, words, 1)
        general = (visual @ self.visual[indices].T).float() + textual @ self.textual[indices].T
        general = (
            general
            + gates.rank * self.rarity[indices]
            + _COPY_WEIGHT * gates.copy * in_question[:, FIRST_WORD:][:, indices]
        )
        general = general + self.language(self._apply_dropout(question), lm_states, indices)

        # The presence of the question's topic in the image decides "yes", "no" and "does not apply".
        presence = torch.cat(
            [matches[..., 1:].amax(2) - _TYPICAL_REGION_MATCH, matches[..., 0] - _TYPICAL_IMAGE_MATCH], 1
        )
        image_hidden = self.image(2 * self._apply_dropout(global_image + region, _INPUT_DROPOUT)) + self.match(presence)
        textual = _TRAINED_ANSWER_WEIGHT * self.trained_answer(
            self._apply_dropout(question + self.image_gate(question).tanh() * image_hidden)
        )
        visual = _TRAINED_IMAGE_WEIGHT * (gates.trained_image * global_image + gates.trained_region * region)
        trained_scores = (visual @ self.visual[: self.trained_count].T).float() + textual @ self.textual[
            : self.trained_count
        ].T
        return general, trained_scores, gates

    def _apply_dropout(self, values: Tensor, probability: float = _DROPOUT) -> Tensor:
        return F.dropout(values, probability, self.training)


def _compute_frequency_prior(gates: Gates, counts: Tensor) -> Tensor:
    return gates.frequency * counts.log1p() + gates.trained


def _init_zeros(layer: nn.Linear) -> nn.Linear:
    """Zero the layer, so that training starts from the encoder's zero-shot prediction."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class LanguagePrior(nn.Module):
    """Scores each answer by a language model's log-probability of its first token, given the question."""

    first_tokens: Tensor
    is_multi_token: Tensor
    guess_mean: Tensor

    def __init__(self, lexicon: Lexicon, question_size: int) -> None:
        super().__init__()
        self.register_buffer("first_tokens", lexicon.first_tokens.float(), persistent=False)
        self.register_buffer("is_multi_token", lexicon.is_multi_token.float(), persistent=False)
        self.register_buffer("guess_mean", torch.zeros(lexicon.first_tokens.shape[1]))
        self.gates = nn.Linear(question_size, 3)
        nn.init.zeros_(self.gates.weight)
        nn.init.zeros_(self.gates.bias)

    def forward(self, question: Tensor, lm_states: Tensor, indices: Tensor | slice) -> Tensor:
        """question: [batch, question_size]. lm_states: [batch, features]. Returns [batch, indices]."""
        conditional_gate, marginal_gate, multi_token_gate = self.gates(question).float().split(1, 1)
        first_tokens, is_multi_token = self.first_tokens[indices], self.is_multi_token[indices]
        # The log-probability in two parts: its mean over the training questions, and what this question adds.
        marginal = (first_tokens * self.guess_mean).sum(1) - _TYPICAL_LOG_PROBABILITY
        conditional = ((lm_states.float() - self.guess_mean) @ first_tokens.T).float()
        # The first token is weak evidence for a multi-token answer.
        score = (_CONDITIONAL_GATE[0] + _CONDITIONAL_GATE[1] * conditional_gate) * conditional * (
            1 - is_multi_token / 2
        ) + multi_token_gate * is_multi_token
        return score + (_MARGINAL_GATE[0] + _MARGINAL_GATE[1] * marginal_gate) * marginal * (1 - is_multi_token)
