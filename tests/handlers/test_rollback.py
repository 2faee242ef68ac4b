import copy
import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine as StockEngine
from torch import nn

from camshaft import Alternate, Engine, Events, Every, TrainStep, adopt
from camshaft.handlers import (
    EMA,
    Accumulate,
    Checkpoint,
    ClipGradients,
    EventBus,
    GuardNonFinite,
    MixedPrecision,
    Rollback,
    ToDevice,
    WarmupCosine,
)
from camshaft.handlers.rollback.rule import find_rise
from camshaft.kit import tensors_in
from tests.spikes import adam, batches, blow_up, build, network, quick_rollback, rollbacks
from tests.support import Recorder, assert_same, plain_training, record, renamed, stop_at, weights
from tests.test_gpu_habits import PretendDevice

DATA = batches(80)


def plain(data, model=None, optimizer=adam):
    model = model or network()
    return plain_training(model, optimizer(model.parameters()), data, loss_fn=nn.MSELoss())


def with_targets(change, first, last, data=DATA):
    """Counting the batches from 1."""
    return [(x, change(y) if first <= n <= last else y) for n, (x, y) in enumerate(data, 1)]


@pytest.mark.filterwarnings("error::UserWarning:camshaft")
def test_a_clean_run_is_untouched():
    engine, model, sink = build(quick_rollback())
    engine.run(DATA)
    assert_same(model, plain(DATA))
    assert not sink.of("incident")


@pytest.mark.parametrize(("by", "seen_at"), [(30.0, 38), (math.nan, 34), (math.inf, 34)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_run_equals_one_without_the_steps_since_the_good_state(by, seen_at, device):
    """The copy of step 30 is still on probation at step 33, so it is not trusted."""
    ema, clean_ema = EMA(0.9), EMA(0.9)
    engine, model, sink = build(quick_rollback(), ema, ToDevice(device), model=network(nn.BatchNorm1d(8)))
    blow_up(engine, model, 33, by=by)
    assert engine.run(DATA[:50]).step == 50
    assert rollbacks(sink) == [(seen_at, 20)]
    kept = DATA[:20] + DATA[seen_at:50]
    tolerance = 0 if device == "cpu" else 1e-6
    assert_same(model.cpu(), plain(kept, network(nn.BatchNorm1d(8))), tolerance)
    build(clean_ema, ToDevice(device), model=network(nn.BatchNorm1d(8)))[0].run(kept)
    assert_same(ema.averaged_weights(), clean_ema.averaged_weights(), tolerance)
    losses = sink.series("train/loss")
    assert not losses[40] < 100 and losses[50] < 2


def test_a_copy_of_ruined_weights_is_never_the_good_state():
    engine, model, sink = build(quick_rollback())
    blow_up(engine, model, 30)
    engine.run(DATA[:40])
    assert rollbacks(sink) == [(34, 20)]


def test_a_spike_that_comes_back_is_left_alone_and_its_copy_is_not_trusted():
    engine, model, sink = build(quick_rollback())
    blow_up(engine, model, 30)
    blow_up(engine, model, 32, by=-30.0)
    blow_up(engine, model, 41, by=math.nan)
    engine.run(DATA[:44])
    assert rollbacks(sink) == [(42, 20)]


@pytest.mark.parametrize(("clips", "seen_at"), [(True, 36), (False, 38)])
def test_the_gradient_norm_alone(clips, seen_at):
    """Without clipping, the norm is only sampled until one is high."""
    engine, _, sink = build(quick_rollback(), *[ClipGradients(1.0)] * clips)
    engine.add_event_handler(
        Events.BACKWARD_STARTED(event_filter=lambda _, n: 33 <= n <= seen_at),
        lambda: setattr(engine.state, "objective", engine.state.objective * 1000),
    )
    engine.run(with_targets(lambda y: y * 1.15, 33, seen_at)[:40])
    assert rollbacks(sink) == [(seen_at, 20)] and "the gradient norm rose" in sink.of("incident")[0].values["text"]


def test_what_the_rule_lets_pass():
    def rise(losses, norms=()):
        found = find_rise(losses, norms, 4.0, recent=20, earlier=20)
        return found and found.of

    flat = [1.0, 1.1] * 50
    assert rise(flat + [2.0] * 20) == rise([-each for each in flat] + [0.0] * 20) == "loss"
    assert rise([], flat + [100.0] * 20) == "gradient norm"
    assert not rise(flat + [0.1] * 20, flat + [100.0] * 20)  # leaving a plateau
    assert not rise(flat + [1.0, 500.0] * 10)  # some batches are hard
    assert not rise(flat + [9.0] * 18 + [1.0] * 2)  # it has come back
    assert not rise([1e-9] * 100 + [1e-5] * 20, [1e-6] * 100 + [1e-2] * 20)
    assert not rise([], [0.0] * 100 + [1.0] * 20)


def test_a_users_rule_replaces_the_default():
    def is_spike(losses, norms):
        assert len(losses) == len(norms) <= 24
        return losses[-1] > 1e6

    engine, model, sink = build(quick_rollback(is_spike=is_spike))
    blow_up(engine, model, 13, by=3.0)
    blow_up(engine, model, 41, by=1e4)
    engine.run(DATA[:44])
    assert rollbacks(sink) == [(42, 30)]
    with pytest.raises(TypeError, match="is_spike must be a function"):
        Rollback(is_spike=3.0)


def test_past_the_limit_it_raises_and_a_larger_limit_carries_on():
    def train(limit):
        engine, model, sink = build(quick_rollback(max_rollbacks=limit), Checkpoint("run", Every(steps=5), keep_last=1))
        blow_up(engine, model, 22, 42, 62)
        return engine, model, sink

    engine, model, _ = train(2)
    with pytest.raises(
        RuntimeError, match=r"(?s)At step 66, the loss rose.*step 50.*tried:\n- At step 26.*\n- At step 46"
    ):
        engine.run(DATA)
    assert_same(model, plain(DATA[:10] + DATA[26:30] + DATA[46:50]))
    engine, model, sink = train(3)
    with pytest.warns(UserWarning, match="max_rollbacks was 2"):
        engine.run(DATA)
    assert rollbacks(sink) == [(66, 50)] and sink.of("incident")[-1].values["count"] == 3
    assert_same(model, plain(DATA[:10] + DATA[26:30] + DATA[46:50] + DATA[66:]))


def test_a_stretch_of_harmful_batches_is_passed_over_and_counts_once():
    engine, model, sink = build(quick_rollback(max_rollbacks=1))
    engine.run(with_targets(lambda y: y + 100, 33, 40))
    assert rollbacks(sink) == [(36, 20), (40, 20)]
    assert_same(model, plain(DATA[:20] + DATA[40:]))


def test_a_loss_that_shifts_for_good_becomes_the_new_range_and_uses_up_no_rollback():
    data = with_targets(lambda y: 5 * y, 33, 80)
    engine, model, sink = build(quick_rollback(max_rollbacks=1))
    blow_up(engine, model, 72)
    engine.run(data)
    assert rollbacks(sink) == [(36, 20), (40, 20), (44, 20), (76, 60)]
    assert "changed for good" in sink.of("incident")[2].values["text"]


def test_a_change_that_is_expected_costs_nothing_and_a_resume_does_not_forget_twice():
    def train(folder, stop):
        rollback = quick_rollback()
        engine, model, sink = build(rollback, Checkpoint(folder))
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: rollback.expect_change())
        blow_up(engine, model, 62)
        stop_at(engine, stop)
        engine.run(with_targets(lambda y: 5 * y, 41, 80), epoch_length=40, max_epochs=2)
        return rollbacks(sink)

    assert train("straight", 99) == train("run", 63) + train("run", 99) == [(66, 50)]


def test_the_schedule_goes_on_and_an_optimizers_own_count_goes_back():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["k"] = self.param_groups[0].get("k", 0) + 1
            super().step()

    rates = []
    for ruined in ((), (3,), (23,)):
        engine, model, _ = build(quick_rollback(), WarmupCosine(), optimizer=lambda p: Counting(p, lr=0.05))
        blow_up(engine, model, *ruined, by=math.nan)
        rates.append(record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.metrics["train/lr"]))
        counted = engine.run(DATA[:30]).optimizers[0].param_groups[0]["k"]
        assert counted == {(): 30, (3,): 26, (23,): 16}[ruined]
    assert rates[0] == rates[1] == rates[2]


def test_fp16_overflows_are_routine_and_a_spike_leaves_the_scale_as_it_was():
    def train(*ruined):
        precision = MixedPrecision("fp16", init_scale=2**14, growth_interval=2)
        engine, model, sink = build(quick_rollback(), precision, model=network(dtype=torch.float32))
        blow_up(engine, model, *ruined, by=1e6)
        scales = record(engine, Events.ITERATION_COMPLETED, lambda state: (state.step, precision.scale))
        return engine.run(batches(50, dtype=torch.float32)), sink, scales

    state, sink, _ = train()
    assert state.skipped_steps > 8 and not rollbacks(sink)
    state, sink, scales = train(23)
    assert rollbacks(sink) == [(23, 10)] and state.metrics["train/loss"] < 2
    assert [scale for step, scale in scales if step == 23][3] == next(scale for step, scale in scales if step == 10)


@pytest.mark.filterwarnings("ignore:The gradients of step")
def test_beside_a_guard_a_bad_batch_is_skipped_and_bad_weights_go_back():
    engine, model, sink = build(quick_rollback(), GuardNonFinite(max_skips=3))
    blow_up(engine, model, 33, by=math.inf)
    engine.run(with_targets(lambda y: y * math.nan, 5, 6)[:50])
    assert rollbacks(sink) == [(33, 20)]
    assert_same(model, plain(DATA[:4] + DATA[6:22] + DATA[38:50]))

    engine, model, sink = build(quick_rollback(max_rollbacks=1), GuardNonFinite(max_skips=20, replay_mb=0))
    engine.run(with_targets(lambda y: y * math.nan, 24, 40)[:50])
    assert rollbacks(sink) == [(23, 10)]  # after that, there was nothing to undo
    assert "since the replay is turned off. Raise replay_mb" in sink.of("incident")[0].values["text"]


@pytest.mark.filterwarnings("ignore:The gradients of step")
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_batches_that_a_guard_blames_do_not_undo_healthy_steps(precision):
    handlers = [MixedPrecision(precision)] if precision else []
    engine, _, sink = build(quick_rollback(), GuardNonFinite(4), *handlers, model=network(dtype=torch.float32))
    state = engine.run(with_targets(lambda y: y * math.nan, 14, 17, batches(20, dtype=torch.float32)))
    assert (state.step, state.skipped_steps, rollbacks(sink)) == (16, 4, [])


@pytest.mark.filterwarnings("ignore:The gradients of step")
def test_a_guard_that_finds_a_bad_weight_points_to_rollback():
    def train(*handlers):
        engine, model, sink = build(*handlers)
        blow_up(engine, model, 3, by=math.nan)
        engine.run(DATA[:8])
        return rollbacks(sink)

    with pytest.raises(FloatingPointError, match=r"Rollback .* GuardNonFinite\(max_skips=3\)") as raised:
        train(GuardNonFinite())
    assert "unharmed" not in str(raised.value)
    assert train(GuardNonFinite(max_skips=3), quick_rollback()) == [(3, 0)]


@pytest.mark.filterwarnings("ignore:The gradients of step")
def test_a_guard_counts_the_skips_of_each_turn_apart():
    def train(ruined, *handlers, windows=16):
        models, sink = {"first": network(), "second": network()}, Recorder()
        steps = {name: TrainStep(model, adam(model.parameters()), nn.MSELoss()) for name, model in models.items()}
        engine = Engine(Alternate(steps)).attach(GuardNonFinite(3), EventBus(sink), *handlers)
        for name in ruined:
            blow_up(engine, models[name], 4, by=math.nan)
        engine.run(DATA[:windows])
        return rollbacks(sink)

    with pytest.raises(FloatingPointError, match="4 updates in a row"):  # though the first goes on between them
        train(["second"])
    assert train(["first", "second"], quick_rollback()) == [(4, 0)]


def test_a_harder_stretch_that_recurs_is_named_and_more_patience_lets_it_pass():
    data = with_targets(lambda y: 5 * y, 41, 50)[:50]
    with pytest.raises(RuntimeError, match="make patience twice its length"):
        build(quick_rollback(max_rollbacks=1))[0].run(data, max_epochs=2)
    engine, _, sink = build(Rollback(Every(steps=10), patience=20))
    engine.run(data, max_steps=130)
    assert not rollbacks(sink)


def test_an_optimizer_whose_second_moment_overflowed_is_not_trusted():
    """Nothing else shows it: the norm of that step is not sampled, and the loss stays finite."""
    engine, model, sink = build(quick_rollback(), model=network(dtype=torch.float32))
    engine.add_event_handler(Events.BACKWARD_COMPLETED(once=15), lambda: model[0].weight.grad[0].fill_(1e30))
    engine.run(batches(30, dtype=torch.float32))
    assert rollbacks(sink) == [(28, 10)] and "exp_avg_sq for 0.weight" in sink.of("incident")[0].values["text"]


def test_weights_that_the_last_update_ruins_go_back():
    engine, model, sink = build(quick_rollback())
    blow_up(engine, model, 20, by=math.nan)
    engine.run(DATA[:20])
    assert rollbacks(sink) == [(20, 10)]
    assert_same(model, plain(DATA[:10]))


def test_a_weight_that_no_loss_shows_is_healed_so_that_checkpoints_go_on():
    engine, model, sink = build(quick_rollback(), Checkpoint("run", Every(steps=20)), model=network(nn.BatchNorm1d(8)))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=19), lambda: model[1].running_mean.fill_(math.nan))
    with pytest.warns(UserWarning, match="Step 20 is not saved"):
        engine.run(DATA[:40])
    assert rollbacks(sink) == [(28, 10)] and "1.running_mean was not" in sink.of("incident")[0].values["text"]
    assert sink.series("path", "checkpoint").keys() == {40}


def test_the_last_steps_are_looked_at_too(capsys):
    model = network()
    engine = Engine(TrainStep(model, adam(model.parameters()), nn.MSELoss())).attach(Rollback())
    engine.run(with_targets(lambda y: y * math.nan, 13, 13)[:13])
    assert_same(model, network())
    assert "the loss of step 13 was not finite. The run goes on from the state of step 0" in capsys.readouterr().err
    engine, model, sink = build(Rollback(Every(steps=10)))
    blow_up(engine, model, 70)
    engine.run(DATA[:75])
    assert rollbacks(sink) == [(75, 10)]


def test_lazy_weights_and_sparse_state():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LazyLinear(1))

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)

    data = [(x[:, 0].mul(3).long() % 9, y.float()) for x, y in DATA[:26]]
    engine, trained, sink = build(quick_rollback(), model=model(), optimizer=sgd)
    blow_up(engine, trained, 3, 23, by=math.nan)
    engine.run(data)
    assert rollbacks(sink) == [(4, 0), (24, 10)]
    assert_same(trained, plain(data[4:10] + data[24:], model(), sgd), 1e-5)  # the norm coalesces the gradient


@pytest.mark.filterwarnings("error::UserWarning:camshaft")
def test_a_frozen_base_is_not_copied_until_it_is_trained():
    model, rollback, ema = network(), quick_rollback(), EMA(0.9)
    model[0].requires_grad_(False)
    engine, _, sink = build(rollback, ema, model=model)
    shapes = record(engine, Events.ITERATION_COMPLETED, lambda _: {t.shape for t in tensors_in(rollback.state_dict())})
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=30), lambda: model.requires_grad_(True))
    averages = record(engine, Events.ITERATION_COMPLETED(once=20), lambda _: copy.deepcopy(ema.averaged_weights()))
    blow_up(engine, model, 33)
    engine.run(DATA[:38])
    assert (8, 4) not in shapes[29] and (1, 8) in shapes[29] and rollbacks(sink) == [(38, 20)]
    expected = network()
    expected[0].requires_grad_(False)
    assert_same(model, plain(DATA[:20], expected))
    assert_same(ema.averaged_weights(), averages[0])


def test_a_frozen_teacher_that_moves_and_a_holder_that_asks_go_back():
    class Tally(nn.BatchNorm1d):
        rolls_back = True

    def train(ruined):
        model, tally = network(nn.Linear(8, 8).requires_grad_(False)), Tally(1)
        engine, _, _ = build(quick_rollback(), Checkpoint(f"run{ruined}", extra={"tally": tally}), model=model)
        engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: model[1].weight.data.mul_(0.99))
        engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: tally.num_batches_tracked.add_(1))
        blow_up(engine, model, ruined, by=math.nan)
        seen = record(engine, Events.ITERATION_COMPLETED, lambda _: weights(model) | weights(tally))
        engine.run(DATA[: ruined + 1])
        return seen

    seen = train(23)
    assert_same(seen[-1], seen[9])
    with pytest.warns(UserWarning, match=r"1\.weight is not rolled back"):
        train(3)


def test_steps_that_take_turns_have_a_range_each_and_go_back_together():
    def scaled(prediction, target):
        return 100 * nn.functional.mse_loss(prediction, target)

    models, sink = {"small": network(), "large": network()}, Recorder()
    losses = {"small": nn.MSELoss(), "large": scaled}
    steps = {name: TrainStep(model, adam(model.parameters()), losses[name]) for name, model in models.items()}
    engine = Engine(Alternate(steps)).attach(quick_rollback(), EventBus(sink))
    blow_up(engine, models["small"], 52)
    engine.run(DATA[:70])
    assert rollbacks(sink) == [(60, 30)] and "the loss of 'small' rose" in sink.of("incident")[0].values["text"]
    assert_same(models["small"], plain((DATA[:30] + DATA[60:70])[::2]))


@pytest.mark.parametrize("kind", [lambda p: torch.optim.LBFGS(p, max_iter=2), lambda p: torch.optim.Adagrad(p)])
def test_other_optimizers_on_ignites_loop(kind):
    engine, model, sink = build(
        quick_rollback(is_spike=lambda *_: engine.state.step == 24), optimizer=kind, kind=StockEngine
    )
    engine.run(DATA[:26])
    clean, expected, _ = build(optimizer=kind)
    clean.run(DATA[:10] + DATA[24:26])
    assert rollbacks(sink) == [(24, 10)]
    assert_same(model, expected)


def test_a_step_function_of_the_users():
    def step(engine, batch):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss.item()

    optimizer = adam((model := network()).parameters())
    engine = adopt(StockEngine(step), model, optimizer).attach(quick_rollback())
    blow_up(engine, model, 22)
    engine.run(DATA[:30])
    assert_same(model, plain(DATA[:10] + DATA[26:30]))


class Killed(Exception):
    pass


@pytest.mark.filterwarnings("ignore:Step .* is not saved")
@settings(max_examples=6)
@given(st.integers(17, 22), st.sampled_from([30.0, math.nan]), st.integers(-3, 8), st.integers(2, 3), st.integers(0, 9))
def test_a_kill_at_any_point_resumes_to_the_same_result(ruined, by, later, saved_every, seed):
    def train(folder, killed):
        ema = EMA(0.9)
        handlers = [quick_rollback(), ema, Accumulate(2), ClipGradients(1.0), WarmupCosine()]
        handlers += (
            [Checkpoint(folder, Every(steps=saved_every, after_steps=ruined - 3), keep_last=1)] if folder else []
        )
        engine, model, sink = build(*renamed(handlers, seed), model=network(nn.BatchNorm1d(8), nn.Dropout(0.1)))
        blow_up(engine, model, ruined, by=by)

        @engine.on(Events.STEP_STARTED(once=killed))
        def kill():
            raise Killed

        engine.run(DATA, max_steps=32)
        return weights(model) | {f"ema.{name}": each for name, each in ema.averaged_weights().items()}, sink

    shutil.rmtree("run", ignore_errors=True)
    expected, sink = train(None, 99)
    with pytest.raises(Killed):
        train("run", ruined + later + 1)
    assert_same(train("run", 99)[0], expected)
    assert len(rollbacks(sink)) == 1


def test_a_saved_state_that_no_longer_fits_is_replaced_at_the_start():
    build(quick_rollback(), Checkpoint("run"))[0].run(DATA, max_steps=25)
    engine, model, sink = build(quick_rollback(), Checkpoint("run"), EMA())
    blow_up(engine, model, 27, by=math.nan)
    with pytest.warns(UserWarning, match="program differs"), pytest.warns(UserWarning, match="lacks the handler EMA"):
        engine.run(DATA, max_steps=30)
    assert rollbacks(sink) == [(28, 25)]


def test_the_host_waits_for_the_device_only_every_tenth_window():
    model, device = network(dtype=torch.float32), PretendDevice()
    engine = Engine(TrainStep(model, adam(model.parameters()), nn.MSELoss())).attach(ToDevice("cpu"), Rollback())
    reads = record(engine, Events.STEP_STARTED, lambda _: device.reads)
    with device:
        engine.run(batches(22, dtype=torch.float32))
    assert [step for step in range(2, 22) if reads[step] != reads[step - 1]] == [10, 20]
