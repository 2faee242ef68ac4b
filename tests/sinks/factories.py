"""Models, and functions that build them, as a user's own module would have them."""

import torch
from torch import nn

from tests.sinks.layers import Doubling


def classifier(width=5):
    return nn.Sequential(nn.Linear(4, width), Doubling(), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Linear(width, 3))


class Language(nn.Module):
    """It has tied weights, takes keywords, and computes its own loss."""

    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, mask, labels=None):
        logits = self.head(self.embed(tokens) * mask[..., None])
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class Picky(nn.Linear):
    def forward(self, x, sizes=None):
        assert x.std() > 0, "no two inputs differ"
        return super().forward(x)


def generator():
    return nn.Linear(2, 4)


def named_generator():
    return {"generator": generator()}


def both():
    return {"generator": generator(), "critic": nn.Linear(4, 1)}


def seeding():
    torch.manual_seed(5)
    return classifier().to("cpu")  # which the meta device does not allow


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x, scale=1.0):
        return super().forward(x) * scale


class RandomFeatures(nn.Linear):
    def __init__(self, persistent=False):
        super().__init__(4, 3)
        self.register_buffer("mix", torch.randn(4, 4), persistent=persistent)
        self.register_buffer("table", torch.arange(4.0), persistent=False)
        self.phase = torch.randn(()) if not persistent else 0

    def forward(self, x):
        return super().forward((x @ self.mix + self.table + self.phase).sin())


def on_a_frozen_base(seed=7):
    torch.manual_seed(seed)
    model = classifier()
    model[0].requires_grad_(False)
    return model
