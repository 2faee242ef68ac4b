import weakref

import pytest
import torch
from torch import nn

from camshaft import Engine, Events, Loader, evaluate, predict
from camshaft.ensemble import CRPSLoss, Forecast, Gather, RolloutStep, gather_tensor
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


def curriculum(step):
    return [[1], [1, 2], [2, 3]][min(step, 2)]


@pytest.mark.parametrize("through_time", [False, True])
@pytest.mark.parametrize("as_terms", [False, True])
@pytest.mark.parametrize("weights", [[3, 0, 0.5], torch.tensor([3, 0, 0.5]), {1: 3, 2: 0, 3: 0.5}.get])
def test_a_curriculum_with_weights_equals_plain_torch(weights, as_terms, through_time):
    model, samples, expected = Members(), forecasts(14), []
    loss_fn = (lambda members, target: {"crps": fair_crps(members, target)}) if as_terms else CRPSLoss()
    options = {"leads": curriculum, "lead_weights": weights, "through_time": through_time}
    engine = Engine(RolloutStep(model, optimizer_for(model), loss_fn, **options)).attach(Accumulate(2))
    losses = record(engine, Events.OPTIMIZER_STEPPED, lambda state: float(state.metrics["train/loss"]))
    engine.attach(ClipGradients(0.2)).run(batched(samples, 2))
    assert_same(model, train_plainly(batched(samples, 4), curriculum, through_time, [3, 0, 0.5], expected), 1e-12)
    assert losses == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_curriculum_goes_on_after_a_resume(stop):
    for steps in stop, 5:
        model = Members()
        engine = rollout_engine(model, leads=lambda step: 1 + step // 2).attach(ClipGradients(0.2), Checkpoint("run"))
        engine.run(Loader(forecasts(10), 2), max_steps=steps)
    assert_same(model, train_plainly(batched(forecasts(10), 2), lambda step: range(1, 2 + step // 2)), 1e-12)


@pytest.mark.parametrize("leads", [5, [2, 5]])
@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x,), lambda x: {"state": x}])
def test_a_forecast_needs_no_targets(leads, pack):
    model, inputs = Members(), batched(forecasts(7), 7)[0][0]
    unpack = (lambda batch: (batch["state"], batch.get("truth"))) if isinstance(pack(0), dict) else None
    step = RolloutStep(model, optimizer_for(model), CRPSLoss(), unpack=unpack)
    forecast = predict(model, Loader([pack(x) for x in inputs], 3, shuffle=True), forward=step.forecast(leads))
    expected = torch.stack(plain_rollout(model, inputs, 5), 1)
    torch.testing.assert_close(forecast, expected if leads == 5 else expected[:, [1, 4]], rtol=0, atol=1e-12)


def test_a_forecast_is_scored_by_lead_with_no_optimizer():
    model, (inputs, targets) = Members(), batched(forecasts(7), 7)[0]
    scores = [fair_crps(each, targets[:, lead]).item() for lead, each in enumerate(plain_rollout(model, inputs, 2))]
    assert evaluate(model, Loader(forecasts(7), 3), CRPSLoss(), forward=Forecast(2)) == pytest.approx(
        {"loss": sum(scores) / 2, "lead_1/loss": scores[0], "lead_2/loss": scores[1]}, abs=1e-12
    )
    with pytest.raises(ValueError, match="targets for 3"):
        evaluate(model, Loader(forecasts(7), 3), CRPSLoss(), forward=Forecast(4))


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
    with pytest.raises(ValueError, match=r"leads must be.*not 0"):
        Forecast(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"leads": lambda step: step}, r"leads\(0\) must be a whole number of at least 1"),
        ({"leads": lambda step: 1.5}, r"leads\(0\) must be a whole number"),
        ({"leads": lambda step: 4}, "targets for 3"),
        ({"lead_weights": [1, 1]}, "has 2 weights, but the leads go up to 3"),
        ({"lead_weights": [1, -1, 1]}, "Each of lead_weights"),
        ({"lead_weights": lambda lead: float("nan")}, "Each of lead_weights"),
        ({"lead_weights": {1: 1.0}}, "must list a weight"),
        ({"lead_weights": [0, 1], "leads": [1]}, "above 0 for some lead"),
    ],
)
def test_bad_curricula_and_weights(options, message):
    with pytest.raises(ValueError, match=message):
        rollout_engine(Members(), **options).run(batched(forecasts(2), 2))


def test_in_one_process_the_gather_is_the_identity():
    tensor = torch.ones(2, requires_grad=True)
    assert gather_tensor(tensor) is tensor
    (Gather.apply(tensor) * 3).sum().backward()
    assert tensor.grad.tolist() == [3, 3]
