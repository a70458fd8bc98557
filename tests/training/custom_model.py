from torch import nn


class Custom(nn.Module):
    learning_rate = 0.01

    def __init__(self, vocabulary, image_size):
        super().__init__()
        self.words = nn.Embedding(len(vocabulary.words) + 2, image_size, padding_idx=0)
        self.answers = nn.Linear(image_size, len(vocabulary.answers))

    def forward(self, words, images):
        return self.answers(self.words(words).sum(1) / 8 + images)
