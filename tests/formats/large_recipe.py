"""The program that wrote `large_v1` by stopping at step 2. It must keep working as it is."""

import torch
from torch import nn

from camshaft import Engine, Loader, TrainStep
from camshaft.handlers import Checkpoint

SIZE = 4_200_000


def collate(indices):
    return torch.tensor(indices), torch.zeros(len(indices), 1)


def forward(model, batch):
    return model(batch[0][:, None] / SIZE), batch[1]


def build(folder):
    model = nn.Linear(1, 1)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss(), forward=forward))
    return engine.attach(Checkpoint(folder)), Loader(range(SIZE), 3, shuffle=True, collate_fn=collate)
