import pytest
import torch
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

from camshaft import Engine, Events, Loader, TrainStep, adopt, predict
from camshaft.ensemble import CRPSLoss, RolloutStep, member_noise
from camshaft.handlers import Accumulate, Checkpoint, Compile, EnsembleGather, Seed, Validate
from tests.ensemble.forecasts import Noisy, forecasts, keep_ids, optimizer_for, with_ids
from tests.support import Weight, assert_same


def trained(model, *handlers, batch_size=4, repeat=None, steps=3, **options):
    engine = Engine(RolloutStep(model, optimizer_for(model), CRPSLoss(), advance=keep_ids, **options))
    engine.attach(EnsembleGather(repeat=repeat), *handlers)
    engine.run(Loader(with_ids(forecasts(7)), batch_size), max_steps=steps)
    return model


def test_each_seed_step_batch_sample_member_lead_and_call_has_its_own_normal_noise():
    class Recording(Weight):
        def forward(self, x):
            drawn.extend(member_noise((2, 3, 100)) for _ in range(2))
            return self.w * drawn[-1]

    drawn = []
    for seed in 0, 1:
        model = Recording()
        engine = Engine(RolloutStep(model, optimizer_for(model), CRPSLoss()))
        engine.attach(EnsembleGather(), Accumulate(2), Seed(seed)).run([(torch.zeros(2), torch.zeros(2, 2, 100))] * 4)
    rows = torch.stack(drawn).view(-1, 100)
    assert len(rows) == len(rows[:, 0].unique()) == 192
    assert abs(rows.mean()) < 0.03 and abs(rows.std() - 1) < 0.03
    assert rows.corrcoef().fill_diagonal_(0).abs().max() < 0.5


def test_with_ids_neither_accumulating_nor_repeating_changes_the_update():
    whole = trained(Noisy(4))
    assert_same(trained(Noisy(4), Accumulate(2), batch_size=2), whole, 1e-12)
    assert_same(trained(Noisy(), Accumulate(4), batch_size=1, repeat=4), whole, 1e-12)


def test_it_resumes_exactly():
    trained(Noisy(4), Checkpoint("run"), steps=1)
    assert_same(trained(Noisy(4), Checkpoint("run")), trained(Noisy(4)))


@pytest.mark.parametrize("through_time", [False, True])
def test_a_recomputed_forward_pass_gets_the_same_noise(through_time):
    class Recomputed(Noisy):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=False)

    assert_same(trained(Recomputed(4), through_time=through_time), trained(Noisy(4), through_time=through_time))


def test_a_compiled_model_gets_the_same_noise():
    assert_same(trained(Noisy(4), Compile(backend="eager"), steps=1), trained(Noisy(4), steps=1))


def test_an_adopted_step_gets_the_same_noise():
    ours, theirs, samples = Noisy(), Noisy(), [(x, y[0]) for x, y in forecasts(6)]
    optimizer = optimizer_for(theirs)
    adopted = adopt(create_supervised_trainer(theirs, optimizer, CRPSLoss()), theirs, optimizer)
    for engine in Engine(TrainStep(ours, optimizer_for(ours), CRPSLoss())), adopted:
        engine.attach(EnsembleGather(repeat=3)).run(Loader(samples, 2))
    assert_same(ours, theirs)


def test_a_larger_forecast_begins_with_the_members_of_a_smaller_one():
    def forecast(members, batch_size, *handlers):
        data = Loader(with_ids(forecasts(5)), batch_size, shuffle=True)
        return predict(Noisy(), data, handlers=[EnsembleGather(repeat=members), *handlers])

    torch.testing.assert_close(forecast(8, 2)[:, :3], forecast(3, 5), rtol=0, atol=1e-12)
    assert not torch.allclose(forecast(3, 5, Seed(1)), forecast(3, 5))


def test_ids_may_be_the_start_times_of_a_pandas_index():
    def noise(ids):
        forward = lambda model, batch: member_noise((2, 3), samples=ids)  # noqa: E731
        return predict(nn.Identity(), [torch.zeros(2)], forward=forward, handlers=[EnsembleGather()])

    times = pytest.importorskip("pandas").date_range("2020-01-01", periods=2)
    assert torch.equal(noise(times), noise(times[::-1]).flip(0))


def test_outside_an_ensemble_it_is_randn():
    trained(Noisy(4), steps=1)
    torch.manual_seed(3)
    noise = member_noise((2, 3))
    torch.manual_seed(3)
    assert torch.equal(noise, torch.randn(2, 3))


@pytest.mark.parametrize(
    ("repeat", "shape", "ids", "message"),
    [
        (None, (2,), None, r"\[batch, members"),
        (3, (2, 5), None, r"\[batch \* 3"),
        (None, (2, 5), ["a", "b", "c"], "each of the 2 samples, but has 3"),
    ],
)
def test_bad_input(repeat, shape, ids, message):
    with pytest.raises(ValueError, match=message):
        predict(
            nn.Identity(),
            [torch.zeros(2)],
            forward=lambda model, batch: member_noise(shape, samples=ids),
            handlers=[EnsembleGather(repeat=repeat)],
        )


def test_each_repeat_of_a_window_has_the_same_noise():
    class Recording(Weight):
        def forward(self, x):
            drawn.append(noise := member_noise((2, 3)))
            return self.w * noise

    model, drawn = Recording(1.0), []
    engine = Engine(RolloutStep(model, optimizer_for(model), CRPSLoss()))
    engine.attach(EnsembleGather(), Accumulate(2)).run(data := [(torch.zeros(2), torch.zeros(2, 2))] * 2)
    once, drawn = torch.stack(drawn), []

    def two_draws(model, batch):
        return model(batch[0]) + model(batch[0]), batch[1][:, 0]

    step = TrainStep(model, torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3), CRPSLoss(), forward=two_draws)
    Engine(step).attach(EnsembleGather(), Accumulate(2)).run(data)
    assert len(drawn) == 12 and all(each.equal(once) for each in torch.stack(drawn).split(4))


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize(
    "event", [Events.FORWARD_COMPLETED, Events.VALIDATION_FORWARD_STARTED, Events.VALIDATION_FORWARD_COMPLETED]
)
def test_a_prediction_from_a_listener_changes_nothing_in_the_run(event, shares):
    def outcome(looks):
        model, gather, data = Noisy(), EnsembleGather(repeat=3), Loader(forecasts(5), 3)
        engine = Engine(RolloutStep(model, optimizer_for(model), CRPSLoss())).attach(gather, Validate(data))
        if looks:
            engine.add_event_handler(
                event, lambda: predict(model, [torch.ones(1, 3).double()], handlers=[gather] * shares)
            )
        return engine.run(data).metrics["valid/loss"]

    assert outcome(True) == outcome(False)
