"""The model of `custom_run/`. That run stores a digest of this code, so do not change it."""

import torch
from torch import nn

EMBEDDING_SIZE = 8


def build_classifier(answer_count):
    return nn.Sequential(nn.Tanh(), nn.Linear(EMBEDDING_SIZE, answer_count))


class BagClassifier(nn.Module):
    image_encoder = None
    learning_rate = 0.05
    batch_size = 16

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.embedding = nn.EmbeddingBag(len(vocabulary.words) + 2, EMBEDDING_SIZE, padding_idx=0)
        self.classifier = build_classifier(len(vocabulary.answers))

    def forward(self, words, images):
        return self.classifier(self.embedding(words))

    def loss(self, logits, answers):
        return nn.functional.cross_entropy(logits, answers, label_smoothing=0.1)

    def optimizer(self, learning_rate):
        return torch.optim.Adam(self.parameters(), learning_rate)
