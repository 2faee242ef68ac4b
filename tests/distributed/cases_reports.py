"""What is reported of, and scored on, weights that the ranks share out."""

import math

import torch
from torch import nn

from camshaft import Events, Every, Loader, load_model
from camshaft.handlers import Checkpoint, EventBus, GradientSync, Shard, Validate
from camshaft.kit import local_part
from tests.distributed.cases_updates import SAMPLES
from tests.distributed.harness import case, rank
from tests.support import Recorder, assert_same, batched, plain_training, token_engine, token_loss, token_model


@case(2)
def nan_in_another_ranks_shard_fails_the_run():
    sink = Recorder()
    engine, model = token_engine(Shard(nn.Linear), EventBus(sink))

    def spoil():
        if rank() == 1:
            local_part(model[3].bias).detach().fill_(math.nan)

    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), spoil)
    engine.run(Loader(SAMPLES, 2), max_steps=2)
    if rank() == 0:
        assert sink.messages[-1].values["status"] == "FAILED" and "3.bias" in sink.messages[-1].values["reason"]


class Shifting(torch.optim.SGD):
    """Its eval weights differ from its training weights, and it finds its way back only up to rounding."""

    training = False

    @torch.no_grad()
    def _switch(self, training, factor):
        if training != self.training and self.state:
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(self.state[parameter]["momentum_buffer"], alpha=factor)
        self.training = training

    def train(self):
        self._switch(True, -0.3)

    def eval(self):
        self._switch(False, 0.3)


def shifting(parameters, lr):
    return Shifting(parameters, lr, momentum=0.5)


@case(2, ddp=GradientSync, shard=lambda: Shard(nn.Linear))
def an_optimizers_eval_weights_are_scored_and_saved(strategy):
    def run(*handlers, steps):
        engine, model = token_engine(strategy(), *handlers, optimizer=shifting)
        return model, engine.run(Loader(SAMPLES[:12], 2), max_steps=steps).metrics

    for steps in (2, 3):
        model, metrics = run(Validate(Loader(SAMPLES, 4), Every(steps=1)), Checkpoint("run"), steps=steps)
    assert_same(model, run(steps=3)[0])
    plain = token_model()
    optimizer = shifting(plain.parameters(), 0.1)
    optimizer.train()
    plain_training(plain, optimizer, batched(SAMPLES[:12], 4))
    optimizer.eval()
    load_model(loaded := token_model(seed=9), "run")
    assert_same(loaded, plain, 1e-12)
    inputs, targets = batched(SAMPLES, len(SAMPLES))[0]
    assert abs(metrics["valid/loss"] - token_loss(plain(inputs), targets).item()) < 1e-12
