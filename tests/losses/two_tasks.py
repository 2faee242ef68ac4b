"""A masked regression beside a classification, each with its own head."""

import torch
import torch.nn.functional as F
from torch import nn

from camshaft import TrainStep


class TwoHeads(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.body, self.box, self.label = nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(4, 3)
        self.to(dtype)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.box(hidden), self.label(hidden)


def task_samples(n, dtype=torch.float64):
    """Samples 2 to 9 have no box, so some batches and some whole windows have none."""
    generator = torch.Generator().manual_seed(0)
    inputs, boxes = (torch.randn(n, size, generator=generator).to(dtype) for size in (3, 2))
    known = torch.rand(n, generator=generator) < 0.6
    known[2:10] = False
    labels = torch.randint(3, (n,), generator=generator)
    return [(x, (box, has, label)) for x, box, has, label in zip(inputs, boxes, known, labels, strict=True)]


def two_means(prediction, target):
    errors = (prediction[0] - target[0]).square().sum(1)
    return {"box": (errors * target[1]).sum() / target[1].sum(), "label": F.cross_entropy(prediction[1], target[2])}


def plain_total(prediction, target):
    errors = (prediction[0] - target[0]).square().sum(1)
    return (errors * target[1]).sum() / target[1].sum().clamp(min=1) + F.cross_entropy(prediction[1], target[2])


def counts(batch):
    return {"box": batch[1][1].sum(), "label": len(batch[0])}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3)


def task_step(model, kind=TrainStep):
    return kind(model, adamw(model), two_means, counts=counts)
