"""The models and data that are timed. The data is random, since only its shape matters."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset


@dataclass(frozen=True)
class Work:
    title: str
    model: Callable[[], nn.Module]
    samples: Callable[[int], tuple[Tensor, Tensor]]
    batch: int
    steps: int
    source: str = "tensors"
    """One of "tensors" (a shuffled TensorDataset), "dataset" (an ordinary one, shuffled) or "list" (ready batches)."""

    def dataset(self) -> Dataset:
        torch.manual_seed(0)
        x, y = self.samples(self.batch * self.steps)
        return Ordinary(x, y) if self.source == "dataset" else TensorDataset(x, y)


class Ordinary(Dataset):
    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.tensors[0][index], self.tensors[1][index]


def loss_of(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    x, y = batch
    return F.cross_entropy(model(x), y)


def mlp(*widths: int) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    return build


def classes(*shape: int) -> Callable[[int], tuple[Tensor, Tensor]]:
    return lambda count: (torch.randn(count, *shape), torch.randint(10, (count,)))


def tokens(length: int, vocabulary: int) -> Callable[[int], tuple[Tensor, Tensor]]:
    return lambda count: (torch.randint(vocabulary, (count, length)), torch.randint(vocabulary, (count, length)))


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def convnet() -> nn.Module:
    body = [convolution(3, 32), convolution(32, 64, 2), convolution(64, 128, 2)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def resnet() -> nn.Module:
    """About the size of ResNet-34."""
    layers = [convolution(3, 32, 2)]
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        layers.append(convolution(width // 2, width, 2))
        layers += [Residual(convolution(width, width), convolution(width, width)) for _ in range(blocks)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


class Transformer(nn.Module):
    def __init__(self, vocabulary: int = 256, width: int = 256, depth: int = 4, hidden: int = 896) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        layer = nn.TransformerEncoderLayer(width, width // 64, hidden, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(words))).transpose(1, 2)


SMALL = mlp(64, 128, 10), classes(64)
ALONE = {
    "mlp": Work("MLP 64-128-10, TensorDataset, 300 steps", *SMALL, 64, 300),
    "mlp-short": Work("the same, 30 steps", *SMALL, 64, 30),
    "mlp-dataset": Work("the same, ordinary dataset, 30 steps", *SMALL, 64, 30, "dataset"),
    "mlp-list": Work("the same, ready batches, 30 steps", *SMALL, 64, 30, "list"),
    "convnet": Work("convolutional net, 30 steps", convnet, classes(3, 32, 32), 32, 30),
    "transformer": Work("3M-parameter transformer, 30 steps", Transformer, tokens(32, 256), 8, 30),
}
PAIR = {
    "pair-mlp": Work("MLP 64-128-10, 30 steps", *SMALL, 128, 30),
    "pair-wide": Work("MLP 784-1024-1024-10, 30 steps", mlp(784, 1024, 1024, 10), classes(784), 128, 30),
    "pair-transformer": Work("3M-parameter transformer, 30 steps", Transformer, tokens(32, 256), 16, 30),
}
GPU = {
    "gpu-mlp": Work("MLP 64-128-10, 1,000 steps", *SMALL, 64, 1000),
    "gpu-resnet": Work("ResNet-34-sized, 30 steps", resnet, classes(3, 224, 224), 64, 30),
    "gpu-gpt": Work("GPT-2-sized, 20 steps", lambda: Transformer(50257, 768, 12, 3072), tokens(512, 50257), 8, 20),
}
