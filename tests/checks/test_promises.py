import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from camshaft import Alternate, Engine, Events, Loader, TrainStep
from camshaft.checks import check_resume, check_split
from camshaft.handlers import EMA, Accumulate, Checkpoint, EventBus, MixedPrecision, WarmupCosine
from camshaft.sinks import JsonlSink
from tests.support import Augmented, token_loss, token_samples

SAMPLES = token_samples(18, torch.float32)


def builder(
    middle=nn.Identity,
    loss_fn=token_loss,
    more=lambda engine: None,
    data=lambda: Loader(Augmented(SAMPLES), 6, shuffle=True),
):
    def build():
        model = nn.Sequential(nn.Linear(4, 6), middle(), nn.Tanh(), nn.Linear(6, 5))
        engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), loss_fn))
        more(engine.attach(Checkpoint("users_run"), EventBus(JsonlSink("users.jsonl"))))
        return engine, data()

    return build


@pytest.mark.parametrize("check", [check_split, check_resume])
@pytest.mark.parametrize("precision", ["auto", "bf16", "fp16"])
def test_a_sound_engine_passes_and_nothing_of_the_users_is_touched(check, precision):
    before = torch.get_rng_state()
    report = check(
        builder(more=lambda engine: engine.attach(Accumulate(2), EMA(), WarmupCosine(), MixedPrecision(precision)))
    )
    assert report.ok and "holds" in str(report), report
    assert not list(Path().iterdir()) and torch.equal(before, torch.get_rng_state())


class Centered(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn(())


def means_over_two_counts(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) + logits.square().mean()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"middle": lambda: nn.BatchNorm1d(6)}, "BatchNorm (1)"),
        ({"middle": Centered}, "other samples"),
        ({"loss_fn": means_over_two_counts}, "counts=lambda batch: {name: count}"),
        ({"middle": Noise}, "random numbers"),
    ],
)
def test_check_split_finds_a_planted_fault(fault, cause):
    report = check_split(builder(**fault))
    assert not report.ok and report.first_tensor == "0.weight" and report.largest_difference > 1e-2
    assert cause in report.cause and cause in str(report)


class Annealed(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


def bare_scheduler(engine, event=Events.OPTIMIZER_STEPPED):
    scheduler = torch.optim.lr_scheduler.LambdaLR(engine.state.optimizers[0], lambda step: 1 / (1 + step))
    engine.add_event_handler(event, lambda: scheduler.step())


class OwnGenerator(Augmented):
    def __init__(self, seed):
        super().__init__(SAMPLES)
        self.hidden = [np.random.default_rng(seed)]

    def __getitem__(self, index):
        return self.samples[self.hidden[0].integers(18)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"middle": Annealed}, "nothing saves (model.1.calls)"),
        ({"more": bare_scheduler}, "Schedule(scheduler)"),
        (
            {"more": lambda engine: bare_scheduler(engine, Events.EPOCH_COMPLETED), "data": lambda: Loader(SAMPLES, 2)},
            "Schedule(scheduler)",
        ),
        ({"data": lambda: DataLoader(OwnGenerator(0), 6)}, "other batches"),
        ({"data": lambda seeds=itertools.count(): DataLoader(OwnGenerator(next(seeds)), 6)}, "Even two uninterrupted"),  # noqa: B008
    ],
)
def test_check_resume_finds_a_planted_fault(fault, cause):
    report = check_resume(builder(**fault))
    assert not report.ok and report.first_tensor == "0.weight" and report.largest_difference > 0
    assert cause in report.cause


def test_check_resume_saves_what_the_users_checkpoint_would():
    def build():
        model, counter = nn.Linear(4, 1), nn.BatchNorm1d(1)
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss()))
        engine.add_event_handler(Events.STEP_STARTED, lambda: model.bias.data.add_(counter.num_batches_tracked.add_(1)))
        return engine.attach(Checkpoint("users_run", extra={"counter": counter} if saved else None)), regression()

    for saved in False, True:
        assert check_resume(build, steps=2).ok == saved


def regression(scale=1.0):
    return [(torch.randn(12, 4), scale * torch.randn(12, 1)) for _ in range(6)]


def normalised_step(**options):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    return TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss(), **options)


def test_check_split_does_not_pass_for_want_of_finite_gradients():
    def check(init_scale):
        precision = lambda: MixedPrecision("fp16", init_scale)  # noqa: E731
        return check_split(lambda: (Engine(normalised_step()).attach(precision()), regression(100)))

    with pytest.raises(ValueError, match="smaller init_scale"):
        check(2**20)
    assert "BatchNorm" in check(1).cause


def test_an_fp16_overflow_in_the_parts_alone_is_no_fault():
    def build():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss()))
        cancelling = torch.full((3, 1), 100.0), torch.tensor([[20.0], [-10.0], [-10.0]])
        return engine.attach(MixedPrecision("fp16")), [cancelling, (torch.ones(3, 1), torch.ones(3, 1))]

    assert check_split(build).ok


def test_check_split_refuses_a_batch_that_it_cannot_cut():
    def forward(model, batch):
        return model(torch.from_numpy(batch[0])), torch.from_numpy(batch[1])

    data = [(x.numpy(), y.numpy()) for x, y in regression()]
    with pytest.raises(ValueError, match="cannot cut this tuple"):
        check_split(lambda: (Engine(normalised_step(forward=forward)), data))


def test_check_split_reaches_every_step_that_takes_a_turn():
    def build():
        model = nn.Linear(4, 1)
        critic = TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss())
        return Engine(Alternate({"critic": critic, "artist": normalised_step()}, turns={"critic": 5})), regression()

    assert "BatchNorm (artist.0)" in check_split(build).cause


def test_check_resume_does_not_pass_for_want_of_finite_weights():
    def build():
        model = nn.Linear(1, 1)
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss()))
        return engine, [(torch.ones(2, 1), torch.full((2, 1), torch.nan))] * 4

    with pytest.raises(ValueError, match="did not stay finite"):
        check_resume(build)
