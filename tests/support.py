"""Small models and data, and plain-torch references to compare with."""

import ast
import importlib
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from camshaft import Engine, Events, TrainStep
from camshaft.sinks import Sink

CLASSES = 5
ROOT = Path(__file__).parents[1]


def token_model(dtype=torch.float64, dropout=0.0, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, CLASSES)).to(dtype)


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def token_samples(n, dtype=torch.float64, seed=1):
    """Sequences with unequal numbers of targets."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(n, 6, 4, generator=generator).to(dtype)
    targets = torch.randint(CLASSES, (n, 6), generator=generator)
    targets[torch.arange(6) >= torch.randint(1, 7, (n, 1), generator=generator)] = -100
    return list(zip(inputs, targets, strict=True))


def batched(samples, size):
    return [torch.utils.data.default_collate(samples[at : at + size]) for at in range(0, len(samples), size)]


def token_engine(*handlers, kind=Engine, lr=0.1, optimizer=torch.optim.SGD, **model_options):
    model = token_model(**model_options)
    engine = kind(TrainStep(model, optimizer(model.parameters(), lr=lr), token_loss))
    for handler in handlers:
        handler.attach(engine)
    return engine, model


def plain_training(model, optimizer, batches, *, loss_fn=token_loss, clip=None, epochs=1):
    for _ in range(epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss_fn(model(inputs), targets).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model


def plain_tokens(batches, *, lr=0.1, optimizer=torch.optim.SGD, **options):
    model = token_model()
    return plain_training(model, optimizer(model.parameters(), lr=lr), batches, **options)


def weights(model):
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in model.state_dict().items()}
    return {key: value.clone() for key, value in whole.items()}


def assert_same(one, other, tolerance=0.0):
    one, other = (weights(each) if isinstance(each, nn.Module) else each for each in (one, other))
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


class Weight(nn.Module):
    """One weight from 0. With `mean_loss`, its gradient is the mean of the inputs."""

    def __init__(self, value=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([value]))

    def forward(self, x):
        return self.w * x


def mean_loss(prediction, target):
    return prediction.mean()


def gradients(*values):
    """A batch whose targets have these gradients."""
    return torch.tensor(values, dtype=torch.float32), torch.zeros(len(values))


def weight_engine(*handlers, lr=1.0, kind=Engine):
    model = Weight()
    engine = kind(TrainStep(model, torch.optim.SGD(model.parameters(), lr=lr), mean_loss))
    for handler in handlers:
        handler.attach(engine)
    return engine, model


class Stream:
    """Iterable again and again, with no length."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


class Augmented:
    """Draws from all three global generators."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, targets = self.samples[index]
        return inputs + 0.1 * (torch.randn_like(inputs) + random.random() + np.random.rand()), targets


class Recorder(Sink):
    def __init__(self):
        self.messages = []

    def receive(self, message):
        self.messages.append(message)

    def of(self, topic):
        return [message for message in self.messages if message.topic == topic]

    def series(self, name, topic="training_step"):
        return {message.step: message.values[name] for message in self.of(topic)}


def record(engine, event, read=lambda state: state.step):
    seen = []
    engine.add_event_handler(event, lambda engine: seen.append(read(engine.state)))
    return seen


def stop_at(engine, step):
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=step), engine.request_stop)


def script_scores(engine, scores, name="valid/loss"):
    """Replace each validation's result with `scores(step)`."""
    engine.add_event_handler(
        Events.VALIDATION_COMPLETED, lambda: engine.state.metrics.update({name: scores(engine.state.step)})
    )


def copy_of_the_handlers(folder):
    """The files of `camshaft.handlers`, unchanged, as the package `my_handlers`."""
    if "my_handlers" not in sys.modules:
        shutil.copytree(ROOT / "camshaft/handlers", Path(folder, "my_handlers"))
        sys.path.append(str(Path(folder).absolute()))
    package = importlib.import_module("my_handlers")
    ancestors = {cls.__module__ for name in package.__all__ for cls in getattr(package, name).__mro__}
    assert not any(module.startswith("camshaft.handlers") for module in ancestors)
    return package


def renamed(handlers, seed):
    """Random names, which depend on the seed and the old name alone, so that a resume finds its state."""
    for handler in handlers:
        handler.name = f"{random.Random(f'{seed} {handler.name}').getrandbits(40):010x}"
    return handlers


def from_the_docs(name):
    """A class that the page on extending defines, without the lines that use it."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), re.DOTALL | re.MULTILINE)
    tree, names = ast.parse(next(block for block in blocks if f"class {name}(" in block)), {}
    tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]
    exec(compile(tree, "extending.md", "exec"), names)
    return names[name]


def plain_sam(model, batches, *, radius=0.05, clip=None):
    """Returns the model, and the loss of each step before the climb."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for inputs, targets in batches:
        losses.append(token_loss(model(inputs), targets))
        slope = torch.cat([part.flatten() for part in torch.autograd.grad(losses[-1], list(model.parameters()))])
        start = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(start + radius * slope / slope.norm(), model.parameters())
        optimizer.zero_grad()
        token_loss(model(inputs), targets).backward()
        nn.utils.vector_to_parameters(start, model.parameters())
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model, [loss.item() for loss in losses]
