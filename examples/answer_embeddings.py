"""A model that can predict answers which training never had:

    zsvqa run SOURCE OUT --models examples/answer_embeddings.py:AnswerEmbeddings --answers all

It maps the question and the image into a frozen text embedding space, and scores each candidate by cosine similarity.
Choose its options on the validation split, for example with `--model-option unseen_bias=1`.
"""

import torch
from torch import Tensor, nn

import zsvqa_hf
from zsvqa_hf.runs import Vocabulary


class AnswerEmbeddings(nn.Module):
    embeddings: Tensor  # [candidates, text_size]
    bias: Tensor  # [candidates]

    def __init__(
        self,
        vocabulary: Vocabulary,
        image_size: int,
        scale: float = 20.0,
        unseen_bias: float = 2.0,
        hidden_size: int = 512,
    ) -> None:
        super().__init__()
        embeddings = zsvqa_hf.text_features(vocabulary.candidates)  # the training answers, then those of `--answers`
        self.register_buffer("embeddings", scale * nn.functional.normalize(embeddings - embeddings.mean(0)))
        # The loss covers only the training answers, so the others need a bias to compete with them.
        self.register_buffer("bias", unseen_bias * (torch.arange(len(embeddings)) >= len(vocabulary.answers)))
        text_size = embeddings.shape[1]
        self.question = nn.Sequential(nn.LayerNorm(text_size), nn.Linear(text_size, hidden_size), nn.GELU())
        self.image = nn.Sequential(nn.LayerNorm(image_size), nn.Dropout(0.3), nn.Linear(image_size, hidden_size))
        self.output = nn.Sequential(nn.Dropout(0.5), nn.Linear(hidden_size, text_size))

    @staticmethod
    def read_questions(questions: list[str], vocabulary: Vocabulary) -> Tensor:
        return zsvqa_hf.text_features(questions)

    def forward(self, questions: Tensor, images: Tensor) -> Tensor:
        """questions: [batch, text_size]. images: [batch, image_size]. Returns [batch, candidates]."""
        predicted = self.output(self.question(questions) * (1 + self.image(images)))
        return nn.functional.normalize(predicted) @ self.embeddings.T + self.bias
