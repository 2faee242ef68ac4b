"""Training on the numbers that some data gives, with and without an interruption."""

import torch
from torch import nn

from camshaft import Engine, Events, Every, TrainStep
from camshaft.handlers import Checkpoint
from tests.support import assert_same, stop_at


def train(make_data, folder, *handlers, stop=None, cut_at=None, epochs=3, **options):
    """Returns the state, and each batch as a list. The dropout shows any shift of the global generator."""
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 1)), []

    def forward(model, batch):
        x = torch.as_tensor(batch["x"] if isinstance(batch, dict) else batch).float().reshape(-1, 1)
        seen.append(x.flatten().tolist())
        return model(x / 10), x / 10

    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), 0.01), nn.MSELoss(), forward=forward))
    engine.attach(Checkpoint(folder, Every(steps=99), **options), *handlers)
    if stop:
        stop_at(engine, stop)
    if cut_at:
        engine.add_event_handler(
            Events.ITERATION_STARTED(lambda e, _: e.state.iteration == cut_at), engine.terminate_epoch
        )
    data = make_data()
    state = engine.run(data, max_epochs=epochs)
    vars(data).pop("_iterator", None)  # left to the garbage collector, each worker would take 5 s to end
    return state, seen


def assert_resumes(make_data, steps, handlers=tuple, **options):
    """Stop after each of these steps, and go on with new objects."""
    whole, batches = train(make_data, "whole", *handlers(), **options)
    parts = [train(make_data, "stopped", *handlers(), stop=step, **options) for step in (*steps, None)]
    assert [batch for _, part in parts for batch in part] == batches
    assert_same(parts[-1][0].model, whole.model)


def samples_in(batches):
    return sorted(x for batch in batches for x in batch)
