"""A small ensemble model, and its training written out in plain torch."""

import torch
from torch import nn

from camshaft.ensemble import member_noise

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


class Noisy(Members):
    """Makes `members` members a call, or with None one. The inputs are the state and the samples' ids or None."""

    def __init__(self, members=None):
        super().__init__()
        self.members = members

    def forward(self, inputs):
        x, ids = inputs if isinstance(inputs, tuple | list) else (inputs, None)
        if self.members is not None:
            x = (x if x.ndim == 3 else x[:, None]).expand(-1, self.members, -1)
        return self.outer(self.inner(x + member_noise(x.shape, samples=ids, dtype=x.dtype)).tanh())


def keep_ids(inputs, prediction, batch, lead):
    return prediction, inputs[1]


def with_ids(samples):
    return [((inputs, index), targets) for index, (inputs, targets) in enumerate(samples)]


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


def train_plainly(batches, leads=None, through_time=False, lead_weights=(1, 1, 1), losses=None):
    model = Members()
    optimizer = optimizer_for(model)
    for step, (inputs, targets) in enumerate(batches):
        optimizer.zero_grad()
        predictions = plain_rollout(model, inputs, targets.shape[1], through_time)
        chosen = leads(step) if callable(leads) else leads or range(1, len(predictions) + 1)
        loss = sum(lead_weights[lead - 1] * fair_crps(predictions[lead - 1], targets[:, lead - 1]) for lead in chosen)
        loss = loss / sum(lead_weights[lead - 1] for lead in chosen)
        loss.backward()
        if losses is not None:
            losses.append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return model
