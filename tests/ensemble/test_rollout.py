import weakref

import pytest
import torch
from torch import nn

from camshaft import Engine, Events
from camshaft.ensemble import CRPSLoss, Gather, RolloutStep, gather_tensor
from camshaft.handlers import EMA, Accumulate, Checkpoint, ClipGradients, EnsembleGather, MixedPrecision, Validate
from tests.ensemble.forecasts import Members, fair_crps, forecasts, optimizer_for, plain_rollout, train_plainly
from tests.support import Weight, assert_same, batched, record


def rollout_engine(model, **options):
    return Engine(RolloutStep(model, optimizer_for(model), CRPSLoss(), **options))


@pytest.mark.parametrize("through_time", [False, True])
@pytest.mark.parametrize("leads", [None, [2], [1, 3]])
def test_it_equals_a_rollout_in_plain_torch(leads, through_time):
    model, samples = Members(), forecasts(10)
    engine = rollout_engine(model, leads=leads, through_time=through_time)
    state = engine.attach(Accumulate(2), ClipGradients(0.2), Validate(batched(samples, 3))).run(batched(samples, 2))
    plain = train_plainly(batched(samples, 4), leads, through_time)
    assert state.step == 3
    assert_same(model, plain, 1e-12)
    inputs, targets = batched(samples, 10)[0]
    scores = [
        fair_crps(members, targets[:, lead]).item() for lead, members in enumerate(plain_rollout(plain, inputs, 3))
    ]
    assert [state.metrics[f"valid/lead_{lead}/loss"] for lead in (1, 2, 3)] == pytest.approx(scores, abs=1e-12)
    assert state.metrics["valid/loss"] == pytest.approx(sum(scores) / 3, abs=1e-12)


@pytest.mark.parametrize(("through_time", "grows"), [(False, False), (True, True)])
def test_detached_leads_keep_memory_flat(through_time, grows):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    def most_saved_tensors(length):
        engine = rollout_engine(Members(), through_time=through_time)
        counts = record(engine, Events.BACKWARD_STARTED, lambda _: len(alive))
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            engine.run(batched(forecasts(2, length), 2))
        return max(counts)

    alive = weakref.WeakSet()
    assert (most_saved_tensors(20) > most_saved_tensors(2)) == grows


def test_advance_gets_forcing_and_repeated_members_stay_apart():
    class Noisy(Weight):
        def forward(self, x):
            return self.w * x + torch.arange(len(x)) % 2

    engine = rollout_engine(
        Noisy(1.0), advance=lambda inputs, prediction, batch, lead: prediction + batch[2][:, lead - 1]
    )
    seen = record(engine, Events.FORWARD_COMPLETED, lambda state: (state.prediction.tolist(), state.target.tolist()))
    batch = torch.tensor([0.0, 10]), torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[100.0], [200]])
    engine.attach(EnsembleGather(repeat=2)).run([batch])
    assert seen == [([[0, 1], [10, 11]], [1, 3]), ([[100, 102], [210, 212]], [2, 4])]


def test_it_resumes_exactly_with_fp16_and_an_average():
    def run(folder, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 3))
        engine = rollout_engine(model).attach(
            EnsembleGather(repeat=3), MixedPrecision("fp16"), EMA(0.5), Checkpoint(folder)
        )
        engine.run([(x.float(), y.float()) for x, y in batched(forecasts(6), 2)], max_steps=steps)
        return model

    run("stopped", 2)
    assert_same(run("stopped", 5), run("straight", 5))


def test_bad_input():
    with pytest.raises(ValueError, match="targets for 3"):
        rollout_engine(Members(), leads=[4]).run(batched(forecasts(2), 2))
    with pytest.raises(ValueError, match="at least 1"):
        rollout_engine(Members(), leads=[0])


def test_in_one_process_the_gather_is_the_identity():
    tensor = torch.ones(2, requires_grad=True)
    assert gather_tensor(tensor) is tensor
    (Gather.apply(tensor) * 3).sum().backward()
    assert tensor.grad.tolist() == [3, 3]
