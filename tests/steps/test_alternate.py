import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine as IgniteEngine
from safetensors.torch import load_file
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from camshaft import Alternate, CheckpointError, Engine, Events, Every, Loader, TrainStep, load_model
from camshaft.checks import check_resume, check_split
from camshaft.cli import main
from camshaft.handlers import (
    EMA,
    Accumulate,
    Checkpoint,
    ClipGradients,
    Compile,
    EarlyStopping,
    EventBus,
    MixedPrecision,
    Schedule,
    Seed,
    Shard,
    Validate,
    ValidationSet,
    WarmupCosine,
)
from tests.losses.two_tasks import TwoHeads, task_samples, task_step
from tests.support import (
    Recorder,
    Stream,
    Weight,
    assert_same,
    batched,
    from_the_docs,
    gradients,
    mean_loss,
    plain_sam,
    record,
    stop_at,
    token_loss,
    token_model,
    token_samples,
)
from tests.two_players import gan, losses, plain_gan, players, samples

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")
DATA, ORDER, TURNS = samples(29), ["critic", "critic", "generator"], {"critic": 2}


def weight_steps(*names, loss_fn=mean_loss):
    models = {name: Weight() for name in names}
    return {name: TrainStep(m, torch.optim.SGD(m.parameters(), lr=1.0), loss_fn) for name, m in models.items()}


@pytest.mark.parametrize("kind", [Engine, IgniteEngine])
@pytest.mark.parametrize("size", [1, 2])
def test_it_equals_a_plain_loop(kind, size):
    engine, models = gan(*[Accumulate(2)] * (size - 1), turns=TURNS, kind=kind, penalty=0.1)
    engine.run(batched(DATA, 4 // size), max_epochs=2)
    assert_same(models, plain_gan(DATA, 4, ORDER, epochs=2, penalty=0.1)[0], 1e-12 if size > 1 else 0)
    assert all(parameter.requires_grad for parameter in models.parameters())


def test_each_step_reports_under_its_name():
    engine, _ = gan(EventBus(sink := Recorder(), when=Every(steps=3)), ClipGradients(9.0), turns=TURNS)
    engine.add_event_handler(Events.FORWARD_COMPLETED, lambda: engine.state.window.report("one", 1.0))
    engine.run(batched(DATA, 4), max_steps=6)
    history = [loss for _, loss in plain_gan(DATA, 4, ORDER)[2]]
    assert sink.series("train/critic/loss") == pytest.approx({3: sum(history[:2]) / 2, 6: sum(history[3:5]) / 2})
    assert sink.series("train/generator/loss") == pytest.approx({3: history[2], 6: history[5]})
    names = {name for message in sink.messages if message.topic.startswith("training") for name in message.values}
    assert names - {"epoch"} == {f"train/{own}/{what}" for own in ORDER for what in ("loss", "lr", "grad_norm", "one")}


def test_a_skipped_window_uses_up_its_turn_and_no_update_of_a_schedule():
    schedule = Schedule(lambda optimizer, total_steps: LambdaLR(optimizer, lambda done: 1 / (1 + done)))
    engine, models = gan(schedule, turns=TURNS)
    engine.add_event_handler(Events.BACKWARD_COMPLETED(once=[2, 3]), lambda: engine.state.window.skip())
    engine.run(batched(DATA, 4))
    assert_same(models, plain_gan(DATA, 4, ORDER, skip=(1, 2), rate=lambda name, n: 0.05 / n)[0], 1e-14)


def cosine(n, total):
    return 0.05 * (1 + math.cos(math.pi * (n - 1) / (total - 1))) / 2


@pytest.mark.parametrize("aim", ["critic", "generator", None])
def test_handlers_can_be_aimed(aim):
    ema, aimed = EMA(0.5, step=aim), [aim] if aim else ["critic", "generator"]
    engine, models = gan(ClipGradients(0.01, step=aim), WarmupCosine(1, step=aim), ema, turns=TURNS)
    engine.run(batched(DATA, 4), max_epochs=2)
    totals = {"critic": 11, "generator": 5}
    expected, averages, _ = plain_gan(
        DATA,
        4,
        ORDER,
        epochs=2,
        clip=dict.fromkeys(aimed, 0.01),
        decay=dict.fromkeys(aimed, 0.5),
        rate=lambda name, n: cosine(n, totals[name]) if name in aimed else 0.05,
    )
    assert_same(models, expected, 1e-12)
    with ema.applied():
        assert_same(models, averages, 1e-12)


def test_each_step_may_have_its_own_handlers():
    decays, clips = {"critic": 0.1, "generator": 0.5}, {"critic": 0.01, "generator": 0.02}
    handlers = [
        each for name in decays for each in (EMA(decays[name], step=name), ClipGradients(clips[name], step=name))
    ]
    gan(*handlers, Checkpoint("run"), turns=TURNS)[0].run(batched(DATA, 4))
    load_model(loaded := players(), "run")
    assert_same(nn.ModuleDict(loaded), plain_gan(DATA, 4, ORDER, clip=clips, decay=decays)[1], 1e-12)


def test_each_step_has_its_own_fp16_scale():
    steps = weight_steps("a", "b")
    engine = Engine(Alternate(steps)).attach(MixedPrecision("fp16", growth_interval=2))
    engine.run([gradients(value) for value in (math.inf, 1, 1, 1, 1, 1)])
    assert (engine.state.metrics["train/a/loss_scale"], engine.state.metrics["train/b/loss_scale"]) == (64, 256)
    assert [step.model.w.item() for step in steps.values()] == [-2, -3]


def test_a_step_with_few_targets_keeps_its_precision_beside_one_with_many():
    engine = Engine(Alternate(weight_steps("many", "few"))).attach(Accumulate(2))
    seen = []
    engine.add_event_handler(
        Events.BACKWARD_STARTED, lambda: engine.state.objective.register_hook(seen.append) and None
    )
    engine.run([gradients(*[1] * 4096)] * 2 + [gradients(1)] * 2, max_epochs=2)
    assert [float(each) for each in seen] == [0.5] * 8


def everything(precision, size):
    return [
        *(Seed(1), Accumulate(size), ClipGradients(0.5, step="critic"), EMA(0.9, step="generator")),
        WarmupCosine(step="critic"),
        Schedule(lambda optimizer, total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total), step="generator"),
        *([MixedPrecision(precision, init_scale=2.0**18, growth_interval=2)] if precision else []),
    ]


@settings(max_examples=10)
@given(st.integers(1, 11), st.integers(1, 3), st.integers(1, 3), st.sampled_from([None, "fp16"]), st.booleans())
def test_a_resume_at_any_step_of_a_turn_gives_the_same_bits(tmp_path_factory, stop, turns, size, precision, stream):
    def train(folder, stop=None):
        handlers = [*everything(precision, size), Checkpoint(folder, Every(steps=100)), EventBus(sink, when=Every(3))]
        engine, models = gan(*handlers, turns={"critic": turns}, dtype=torch.float32, dropout=0.2)
        if stop:
            stop_at(engine, stop)
        own = samples(13, torch.float32)
        engine.run(Stream(batched(own, 2)) if stream else Loader(own, 2, shuffle=True), max_steps=12)
        return models, engine.state.metrics

    top, sink = tmp_path_factory.mktemp("runs"), Recorder()
    expected, metrics = train(top / "straight")
    train(top / "stopped", stop)
    found, found_metrics = train(top / "stopped")
    assert_same(found, expected)
    assert {k: float(v) for k, v in found_metrics.items()} == {k: float(v) for k, v in metrics.items()}


def test_the_checks_pass():
    def build():
        return gan(turns=TURNS)[0], batched(DATA, 4)

    assert check_split(build).ok
    assert check_resume(build).ok


def test_other_turns_at_a_resume_are_told():
    gan(Checkpoint("run"), turns=TURNS)[0].run(batched(DATA, 4))
    with pytest.warns(UserWarning, match="turns was critic, critic, generator, and is now critic, generator"):
        gan(Checkpoint("run"))[0].run(batched(DATA, 4), max_epochs=2)


def test_validation_scores_each_step_and_drives_early_stopping():
    def own(models, batch):
        return models["generator"](batch[1]), batch[0]

    engine, models = gan(
        Validate(batched(DATA, 4), Every(steps=2), {"square": lambda loss, _: loss.square()}),
        Validate(ValidationSet(batched(DATA, 4), nn.MSELoss(), own), Every(steps=2), prefix="fit"),
        EarlyStopping("valid/generator/loss", patience=1, min_delta=10),
    )
    state = engine.run(batched(DATA, 4))
    (whole,) = batched(DATA, 29)
    assert state.step == 4
    assert sorted(state.validation) == [
        "fit/loss",
        *(f"valid/{name}/{what}" for name in models for what in ("loss", "square")),
    ]
    for name, loss_of in losses(models).items():
        assert state.validation[f"valid/{name}/loss"] == pytest.approx(loss_of(whole).item(), abs=1e-12)
    assert state.validation["fit/loss"] == pytest.approx(nn.MSELoss()(*own(models, whole)).item(), abs=1e-12)


def test_load_model_and_export_take_all_models_or_one():
    engine, trained = gan(Checkpoint("run"))
    engine.run(batched(DATA, 4))
    load_model(both := players(), "run")
    assert_same(nn.ModuleDict(both), trained)
    with pytest.raises(CheckpointError, match=r"call load_model\(\{'generator': model\}, \.\.\.\)"):
        load_model(players()["generator"], "run")
    load_model({"generator": (generator := players()["generator"])}, "run")
    assert_same(generator, trained["generator"])
    with pytest.raises(CheckpointError, match=r"no model called 'generater'.*Did you mean 'generator'"):
        load_model({"generater": generator}, "run")
    assert main(["export", "run", "generator.safetensors", "--model", "generator"]) == 0
    assert_same(load_file("generator.safetensors"), generator)


def test_steps_may_share_a_model_and_an_optimizer():
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    steps = {"up": TrainStep(model, optimizer, lambda p, y: -p.mean()), "down": TrainStep(model, optimizer, mean_loss)}
    engine = Engine(Alternate(steps)).attach(WarmupCosine(4), Checkpoint("run"))
    engine.run([gradients(1)] * 4)
    assert model.w.item() == 0.25 - 0.5 + 0.75 - 1


def test_a_step_of_ones_own_takes_its_turn_beside_one_with_counts():
    tokens, model = token_samples(8), token_model()
    sam = from_the_docs("SAM")(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss)
    counted, alone = (task_step(TwoHeads()) for _ in range(2))
    tasks = batched(task_samples(8), 2)
    data = [*batched(tokens[:4], 2), *tasks[:2], *batched(tokens[4:], 2), *tasks[2:]]
    Engine(Alternate({"sam": sam, "counted": counted})).attach(Accumulate(2)).run(data)
    assert_same(model, plain_sam(token_model(), batched(tokens, 4))[0], 1e-12)
    Engine(alone).run(batched(task_samples(8), 4))
    assert_same(counted.model, alone.model, 1e-12)


def test_a_loss_that_learns_is_trained_and_resumed():
    class Scaled(Weight):
        def forward(self, prediction, target):
            return prediction.mean() + self.w.sum()

    def train(epochs):
        model, loss_fn = Weight(), Scaled()
        step = TrainStep(model, torch.optim.SGD([model.w, loss_fn.w], lr=1.0), loss_fn)
        Engine(Alternate({"a": step, **weight_steps("b")})).attach(Checkpoint("run")).run([gradients(1)] * 2, epochs)
        return loss_fn.w.item()

    assert [train(1), train(3)] == [-1, -3]


def test_compiled_models_take_turns():
    engine, models = gan(Compile(backend="eager"), turns=TURNS)
    turns = record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.window.turn)
    engine.run(batched(DATA, 4), max_steps=6)
    assert turns == ORDER * 2
    assert_same(models, plain_gan(DATA[:24], 4, ORDER)[0], 1e-14)


def test_a_loss_that_reaches_only_another_steps_model_is_refused():
    steps = weight_steps("a", "b")
    steps["a"].forward = lambda _, batch: (steps["b"].model(batch[0]), batch[1])
    with pytest.raises(ValueError, match="no gradient"):
        Engine(Alternate(steps)).run([gradients(1)])
    assert steps["b"].model.w.requires_grad


def overlapping():
    trunk = Weight()
    models = {name: nn.Sequential(trunk, Weight()) for name in "ab"}
    return {name: TrainStep(m, torch.optim.SGD(m.parameters()), mean_loss) for name, m in models.items()}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Alternate(list(weight_steps("a").values())), "dict of steps by name"),
        (lambda: Alternate({}), "dict of steps by name"),
        (lambda: Alternate({"a": print}), "'a' must be a TrainStep"),
        (lambda: Alternate(weight_steps("a.b")), "cannot be called 'a.b'"),
        (lambda: Alternate(weight_steps("train")), "cannot be called 'train'"),
        (lambda: Alternate({"a": Alternate(weight_steps("b"))}), "turns of its own"),
        (lambda: Alternate(weight_steps("a"), turns=2), "turns must be a dict"),
        (lambda: Alternate(weight_steps("a"), turns={"a": 0}), r"turns\['a'\] must be a whole number"),
        (lambda: gan(turns={"critik": 2}), "Did you mean 'critic'"),
        (lambda: gan(EMA(step="generater")), "Did you mean 'generator'"),
        (lambda: gan(ClipGradients(1), ClipGradients(1, step="critic")), "clip the gradients of 'critic'"),
        (lambda: gan(WarmupCosine(), WarmupCosine(step="critic")), "conflict"),
        (lambda: Engine(weight_steps("a")["a"]).attach(EMA(step="a")), "there is none"),
        (lambda: Engine(Alternate(overlapping())).attach(Shard()), "share only some of their weights"),
    ],
)
def test_bad_input_is_refused_by_name(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_each_turn_gets_so_many_samples():
    engine, models = gan(Accumulate(samples=7), turns=TURNS)
    engine.run(Loader(DATA, 3), max_epochs=2)
    assert_same(models, plain_gan(DATA, 7, ORDER, epochs=2)[0], 1e-12)


def one_cycle(optimizer, total_steps):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps)


def rates_of(name, engine):
    seen = record(
        engine, Events.OPTIMIZER_STEPPED, lambda state: (state.window.turn, state.metrics.get(f"train/{name}/lr"))
    )
    engine.run([gradients(1)] * 4, max_steps=24)
    return [rate for turn, rate in seen if turn == name]


def test_updates_beyond_a_schedule_keep_its_last_rate():
    engine = Engine(Alternate(weight_steps("a", "b"))).attach(Schedule(one_cycle))
    engine.add_event_handler(Events.BACKWARD_COMPLETED(once=[1, 3, 5, 7]), lambda: engine.state.window.skip())
    planned = rates_of("b", Engine(Alternate(weight_steps("a", "b"))).attach(Schedule(one_cycle)))
    assert rates_of("b", engine) == [*planned, planned[-1], planned[-1]]


def test_a_schedule_ends_with_the_run_after_the_turns_have_changed():
    def rates(turns, stop=None):
        engine = Engine(Alternate(weight_steps("a", "b"), turns)).attach(Schedule(one_cycle), Checkpoint("run"))
        if stop:
            stop_at(engine, stop)
        return rates_of("a", engine)

    assert len(rates({"a": 3}, 12)) == 9
    with pytest.warns(UserWarning, match="turns was"):
        later = rates(None, 16)
    later += rates(None)
    assert len(later) == 6 and later[-2] > later[-1] == pytest.approx(1 / 25 / 1e4)
