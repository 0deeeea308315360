"""BERT for classifying sequences, in plain torch, with its dropout where the original has it."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RATE, HEAD_WIDTH, VOCABULARY, CLASSES = 0.1, 64, 30522, 2
MakeDropout = Callable[[float], nn.Module]


class Layer(nn.Module):
    def __init__(self, width: int, dropout: MakeDropout) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = dropout(RATE)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(x).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = (each.transpose(1, 2) for each in heads.unbind(2))
        seen = F.scaled_dot_product_attention(query, key, value, dropout_p=RATE * self.training)
        x = self.first_norm(x + self.dropout(self.mix(seen.transpose(1, 2).flatten(2))))
        return self.second_norm(x + self.dropout(self.narrow(F.gelu(self.widen(x)))))


class Bert(nn.Module):
    """BERT-base has 12 layers of width 768. The forward returns the loss."""

    def __init__(self, layers: int, width: int, length: int, dropout: MakeDropout) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, width)
        self.places = nn.Parameter(torch.randn(length, width))
        stack = (Layer(width, dropout) for _ in range(layers))
        self.encoder = nn.Sequential(nn.LayerNorm(width), dropout(RATE), *stack)
        pooler = nn.Linear(width, width), nn.Tanh()
        self.head = nn.Sequential(*pooler, dropout(RATE), nn.Linear(width, CLASSES))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        encoded = self.encoder(self.words(tokens) + self.places)
        return F.cross_entropy(self.head(encoded[:, 0]), labels)
