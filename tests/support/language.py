"""A small language model with a tied table, and its batches."""

import torch
from support.snr import snr_db
from torch import nn

import qfuse
from qfuse.ir.constants import distinct_constants

WIDTH, WORDS, VOCABULARY = 64, 200, 1100


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    """Its tokens have correlated channels, and each has one large channel of its own."""

    def __init__(self, tied=True, width=WIDTH, depth=3, outliers=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, width)
        rows = torch.randn(VOCABULARY, 16) @ torch.randn(16, width) / 4 + self.table.weight / 4
        rows[range(VOCABULARY), torch.randint(width, (VOCABULARY,))] += outliers
        self.table.weight.data = rows.detach()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.table.weight
        self.eval().requires_grad_(False)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.norm(self.blocks(self.table(input_ids))))


def ids(seed, rows=8):
    return torch.randint(1, WORDS, (rows, 64), generator=torch.Generator().manual_seed(seed))


def quantized(model, **settings):
    return qfuse.quantize(model, [ids(1), ids(2)], recipe=qfuse.Recipe(**settings))


def unseen_db(q, model):
    return snr_db(model(ids(3)), q(ids(3)))


def tables(q):
    return [a for _, a in distinct_constants([q.graph]) if a.shape == (VOCABULARY, WIDTH)]
