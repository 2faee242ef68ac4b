"""What a split batch and a resume do to the weights, with each trainer's own options for them."""

import logging
import shutil
import warnings

import ignite.engine
import ignite.handlers
import lightning.pytorch as pl
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from camshaft import Engine, Events, Every, Loader, TrainStep
from camshaft.handlers import Accumulate, Checkpoint
from tests.benchmarks.timing import Row

SAMPLES, BATCH, TOKENS = 64, 4, 32
STEPS_AN_EPOCH = SAMPLES // BATCH


def setup(dropout):
    """Sequences of 1 to 32 tokens. The rest of each row is padding, which the loss ignores."""
    torch.manual_seed(0)
    inputs, targets = torch.randint(50, (2, SAMPLES, TOKENS))
    targets[torch.arange(TOKENS) >= torch.randint(1, TOKENS + 1, (SAMPLES, 1))] = -100
    model = nn.Sequential(nn.Embedding(50, 16), nn.Dropout(dropout), nn.Linear(16, 50))
    return model, torch.optim.SGD(model.parameters(), 0.1), TensorDataset(inputs, targets)


def loss_fn(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


# Each trainer trains for `epochs`. With `stop`, it saves after that step and returns. With `resume`, it goes on.


def with_camshaft(model, optimizer, samples, *, epochs=1, accumulate=1, shuffle=False, stop=None, resume=None):
    engine = Engine(TrainStep(model, optimizer, loss_fn)).attach(Accumulate(accumulate))
    if stop or resume:
        engine.attach(Checkpoint("saved", Every(epochs=1)))
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=stop or resume), lambda: engine.request_stop())
    engine.run(Loader(samples, BATCH, shuffle=shuffle), max_epochs=epochs)


def with_ignite(model, optimizer, samples, *, epochs=1, accumulate=1, shuffle=False, stop=None, resume=None):
    engine = ignite.engine.create_supervised_trainer(
        model, optimizer, loss_fn, deterministic=True, gradient_accumulation_steps=accumulate
    )
    parts = {"engine": engine, "model": model, "optimizer": optimizer}
    if stop:
        save = ignite.handlers.Checkpoint(parts, "saved", filename_pattern="last.pt")
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=stop), lambda: (save(engine), engine.terminate()))
    if resume:
        ignite.handlers.Checkpoint.load_objects(parts, torch.load("saved/last.pt", weights_only=False))
    engine.run(DataLoader(samples, BATCH, shuffle=shuffle, num_workers=2), max_epochs=epochs)  # exact only with workers


def with_accelerate(model, optimizer, samples, *, epochs=1, accumulate=1, shuffle=False, stop=None, resume=None):
    seedable = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=seedable)
    # Without a generator of its own, the loader draws a seed on resuming, and that shifts the dropout.
    loader = DataLoader(samples, BATCH, shuffle=shuffle, generator=torch.Generator().manual_seed(0))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    step = resume or 0
    if resume:
        accelerator.load_state("saved")
    for epoch in range(step // STEPS_AN_EPOCH, epochs):
        loader.set_epoch(epoch)
        done = step % STEPS_AN_EPOCH
        for inputs, targets in accelerator.skip_first_batches(loader, done) if done else loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_fn(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
            if (step := step + 1) == stop:
                accelerator.save_state("saved")
                return


def with_lightning(model, optimizer, samples, *, epochs=1, accumulate=1, shuffle=False, stop=None, resume=None):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return loss_fn(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    saves = [pl.callbacks.ModelCheckpoint("saved", "last", every_n_train_steps=stop)] if stop else []
    pl.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        max_steps=stop or -1,
        accumulate_grad_batches=accumulate,
        callbacks=saves,
        enable_checkpointing=bool(stop),
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    ).fit(module, StatefulDataLoader(samples, BATCH, shuffle=shuffle), ckpt_path="saved/last.ckpt" if resume else None)


TRAINERS = {
    "camshaft": with_camshaft,
    "Lightning": with_lightning,
    "accelerate": with_accelerate,
    "ignite": with_ignite,
}


def change_by(train, dropout=0.0, **options):
    model, optimizer, samples = setup(dropout)
    before = parameters_to_vector(model.parameters()).detach()
    train(model, optimizer, samples, **options)
    return parameters_to_vector(model.parameters()).detach() - before


def in_whole_batches(model, optimizer, samples):
    for inputs, targets in DataLoader(samples, 4 * BATCH):
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()


def error(change, right):
    return [float((change - right).norm() / right.norm())]


def other_trainers(device):
    """Always on the host."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        for name, train in TRAINERS.items():
            split = change_by(train, accumulate=4)
            yield Row(f"Accumulating four padded batches: {name}", error(split, change_by(in_whole_batches)))
        for label, dropout in (("", 0.0), (", with dropout", 0.1)):
            for name, train in TRAINERS.items():
                run = {"dropout": dropout, "epochs": 3, "shuffle": True}
                change_by(train, **run, stop=STEPS_AN_EPOCH + 5)
                resumed = change_by(train, **run, resume=STEPS_AN_EPOCH + 5)
                shutil.rmtree("saved")
                yield Row(f"Resuming in mid-epoch{label}: {name}", error(resumed, change_by(train, **run)))
