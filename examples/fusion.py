"""A model of your own: zsvqa run SOURCE OUT --models bow_resnet examples/fusion.py:Fusion

Only `__init__` and `forward` are required. This class also defines the loss, the optimizer and the question
encoding, so that a word that is absent from training still has an embedding.
"""

import torch
from torch import Tensor, nn

import zsvqa_hf
from zsvqa_hf.runs import Vocabulary

TEXT_SIZE, HIDDEN_SIZE = 384, 512


class Fusion(nn.Module):
    """The product of a frozen sentence embedding and the image's features, then a linear layer."""

    image_encoder = "resnet18"
    epochs = 20
    learning_rate = 1e-3

    def __init__(self, vocabulary: Vocabulary, image_size: int) -> None:
        super().__init__()
        self.question = nn.Sequential(nn.LayerNorm(TEXT_SIZE), nn.Linear(TEXT_SIZE, HIDDEN_SIZE), nn.GELU())
        self.image = nn.Sequential(nn.LayerNorm(image_size), nn.Dropout(0.3), nn.Linear(image_size, HIDDEN_SIZE))
        self.answer = nn.Sequential(nn.Dropout(0.5), nn.Linear(HIDDEN_SIZE, len(vocabulary.answers)))

    @staticmethod
    def read_questions(questions: list[str], vocabulary: Vocabulary) -> Tensor:
        """[questions, TEXT_SIZE]. Without this method, `forward` gets word ids."""
        return zsvqa_hf.text_features(questions, text_encoder="sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, questions: Tensor, images: Tensor) -> Tensor:
        """questions: [batch, TEXT_SIZE]. images: [batch, image_size]. Returns [batch, answers]."""
        return self.answer(self.question(questions) * (1 + self.image(images)))

    def loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, answers, label_smoothing=0.1)

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), learning_rate, weight_decay=0.1)
