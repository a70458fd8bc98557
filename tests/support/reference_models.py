"""Reference implementations of the baselines: fp32, packed sequences, dense bags and torchvision.

The tests compare the optimized models with their results, and the benchmarks with their times.
"""

import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms


class ReferenceLstm(nn.Module):
    def __init__(self, words, image_size, answers):
        super().__init__()
        self.embedding = nn.Embedding(words, 200, padding_idx=0)
        self.lstm = nn.LSTM(200, 512, num_layers=2, batch_first=True)
        self.question_layer = nn.Linear(2048, 1024)
        self.image_layer = nn.Linear(image_size, 1024)
        self.answer_layer = nn.Linear(1024, answers)
        self.dropout = nn.Dropout(0.5)

    def forward(self, words, lengths, images):
        """`words` is padded on the right."""
        embedded = self.dropout(self.embedding(words)).tanh()
        packed = nn.utils.rnn.pack_padded_sequence(embedded, lengths.cpu(), batch_first=True, enforce_sorted=False)
        _, (hidden, cell) = self.lstm(packed)
        question = torch.cat([cell[0], hidden[0], cell[1], hidden[1]], 1)
        question = self.question_layer(self.dropout(question)).tanh()
        image = self.image_layer(self.dropout(images / images.norm(dim=1, keepdim=True))).tanh()
        return self.answer_layer(self.dropout(question * image))


class ReferenceLinear(nn.Module):
    def __init__(self, words, image_size, answers):
        super().__init__()
        self.linear = nn.Linear(words + image_size, answers)

    def forward(self, bags, images):
        return self.linear(torch.cat([bags, images], 1))


def make_dense_bag(ids, words):
    bag = torch.zeros(words)
    bag[ids] = 1
    return bag


class ReferenceImageDataset(torch.utils.data.Dataset):
    def __init__(self, paths, size=224):
        self.paths = paths
        normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        self.transform = transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor(), normalize])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@torch.no_grad()
def compute_reference_features(network, paths, *, size=224, device="cpu", workers=0, batch_size=32):
    """Return the input of a timm model's classifier layer."""
    network = network.eval().to(device)
    loader = torch.utils.data.DataLoader(
        ReferenceImageDataset(paths, size), batch_size, num_workers=workers, pin_memory=str(device) != "cpu"
    )
    features = (network.forward_features(batch.to(device, non_blocking=True)) for batch in loader)
    return torch.cat([network.forward_head(batch, pre_logits=True) for batch in features]).cpu()


def save_random_encoder(directory, architecture, *, size=224, seed=0):
    """Save a timm model with random weights in the Hub's layout, and return it."""
    torch.manual_seed(seed)
    network = timm.create_model(architecture, pretrained_cfg_overlay={"input_size": (3, size, size)})
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):  # with timm's initial values, folding batch norm would be the identity
            layer.weight.data.uniform_(0.5, 1.5)
            layer.running_mean.normal_(0, 0.1)
    network.pretrained_cfg |= {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
    timm.models._hub.save_for_hf(network, directory, safe_serialization=True)
    return network
