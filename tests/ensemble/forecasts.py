"""A small ensemble model, and its training written out in plain torch."""

import torch
from torch import nn

PERTURBATIONS = torch.randn(4, 3, generator=torch.Generator().manual_seed(2)).double()


class Members(nn.Module):
    """Each member has its own fixed perturbation, so that any split over ranks makes the same ensemble."""

    def __init__(self, members=slice(None)):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.inner, self.outer = nn.Linear(3, 4).double(), nn.Linear(4, 3).double()
        self.perturbations = PERTURBATIONS[members]

    def forward(self, x):
        return self.outer(self.inner((x if x.ndim == 3 else x[:, None]) + self.perturbations).tanh())


def optimizer_for(model):
    """Not Adam: a CRPS gradient can cancel exactly, and Adam would blow its rounding error up by 1/eps."""
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def forecasts(n, leads=3):
    values = torch.randn(n, 1 + leads, 3, generator=torch.Generator().manual_seed(1)).double()
    return [(row[0], row[1:]) for row in values]


def fair_crps(members, target):
    size = members.shape[1]
    pairs = (members[:, :, None] - members[:, None]).abs().sum((1, 2))
    return ((members - target[:, None]).abs().mean(1) - pairs / (2 * size * (size - 1))).mean()


def plain_rollout(model, inputs, length, through_time=False):
    predictions = []
    for _ in range(length):
        predictions.append(model(inputs))
        inputs = predictions[-1] if through_time else predictions[-1].detach()
    return predictions


def train_plainly(batches, leads=None, through_time=False):
    model = Members()
    optimizer = optimizer_for(model)
    for inputs, targets in batches:
        optimizer.zero_grad()
        predictions = plain_rollout(model, inputs, targets.shape[1], through_time)
        chosen = leads or range(1, len(predictions) + 1)
        torch.stack([fair_crps(predictions[lead - 1], targets[:, lead - 1]) for lead in chosen]).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model
