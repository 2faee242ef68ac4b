"""A model in which the data itself sets off a NaN at a chosen place."""

import math

import torch
from torch import nn

from camshaft import Engine, Handler, TrainStep

#: A sample whose first feature has one of these values fails in the forward or the backward pass of `trap`.
FORWARD, BACKWARD = 100.0, 200.0
PLANTS = {"input": math.nan, "forward": FORWARD, "backward": BACKWARD}
PLACES = {
    "input": "the input batch[0]",
    "forward": "the result of log in the model's module 'trap' (Trap)",
    "backward": "SqrtBackward0, in the backward pass of the model's module 'trap' (Trap)",
}


class Trap(nn.Module):
    def forward(self, hidden, key):
        hidden = hidden + torch.where(key == FORWARD, -1.0, 1.0).log()
        return hidden + (hidden * 0 + (key != BACKWARD)).sqrt()


class Trapped(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.first, self.trap, self.norm = nn.Linear(4, 6), Trap(), norm or nn.Identity()
            self.drop, self.last = nn.Dropout(0.2), nn.Linear(6, 2)

    def forward(self, x):
        return self.last(self.drop(self.norm(self.trap(self.first(x), x[:, :1]).tanh())))


def samples(n, **planted):
    """`samples(8, forward=5)` has sample 5 fail in the forward pass."""
    generator = torch.Generator().manual_seed(1)
    inputs, targets = torch.randn(n, 4, generator=generator), torch.randn(n, 2, generator=generator)
    for place, index in planted.items():
        inputs[index, 0] = PLANTS[place]
    return list(zip(inputs, targets, strict=True))


class Published(Handler):
    def __init__(self, topic="incident"):
        super().__init__()
        self.topic, self.messages = topic, []

    def on_publish(self, topic, step, values):
        if topic == self.topic and values.get("kind", "non_finite") == "non_finite":
            self.messages.append({**values, "step": step})


def engine_of(model, *handlers, loss_fn=None, step=TrainStep, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return Engine(step(model, optimizer, loss_fn or nn.MSELoss(), **options)).attach(*handlers)
