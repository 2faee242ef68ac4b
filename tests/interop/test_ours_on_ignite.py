"""Our handlers on ignite's engine: with a TrainStep ("stock"), and with ignite's own step ("adopted")."""

import io
import json
import math
import signal
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine as StockEngine
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss as LossMetric
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.utils.data import DataLoader

from camshaft import Engine, Events, Every, TrainStep, adopt
from camshaft import handlers as h
from camshaft.sinks import ConsoleSink
from tests.handlers.test_measuring import counting_backend
from tests.support import (
    Augmented,
    Recorder,
    Stream,
    Weight,
    assert_same,
    batched,
    gradients,
    mean_loss,
    plain_tokens,
    record,
    script_scores,
    stop_at,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weight_engine,
)

SAMPLES = token_samples(10)
DATA = batched(SAMPLES, 2)
ONES = [gradients(1)] * 4


@pytest.fixture(params=["stock", "adopted"])
def build(request):
    def build(*handlers, model=None, loss_fn=mean_loss, optimizer=torch.optim.SGD, lr=1.0):
        model = Weight() if model is None else model
        optimizer = optimizer(model.parameters(), lr=lr)
        if request.param == "stock":
            engine = StockEngine(TrainStep(model, optimizer, loss_fn))
        else:
            engine = adopt(create_supervised_trainer(model, optimizer, loss_fn), model, optimizer, loss_fn=loss_fn)
        for handler in handlers:
            handler.attach(engine)
        assert type(engine) is StockEngine
        return engine, model

    return build


def test_a_train_step_alone_on_a_stock_engine():
    engine, model = token_engine(kind=StockEngine)
    assert engine.run(DATA, max_epochs=2).step == 10
    assert_same(model, plain_tokens(DATA, epochs=2))


@pytest.mark.parametrize("wrap", [list, Stream])
def test_accumulate_and_fp16_on_a_stock_engine(wrap):
    engine, model = token_engine(h.Accumulate(2), kind=StockEngine)
    engine.run(wrap(DATA), max_epochs=3)
    assert_same(model, plain_tokens(batched(SAMPLES, 4), epochs=3), 1e-12)
    engine, model = weight_engine(h.MixedPrecision("fp16"), kind=StockEngine)
    engine.run(wrap([gradients(1), gradients(math.inf), gradients(1)]))
    assert model.w.item() == -2


def test_clip_gradients(build):
    engine, model = build(h.ClipGradients(0.1), model=token_model(), loss_fn=token_loss, lr=0.1)
    engine.run(DATA)
    assert_same(model, plain_tokens(DATA, clip=0.1), 1e-15)


def test_schedules(build):
    engine, model = build(h.WarmupCosine(2))
    engine.run(ONES)
    assert model.w.item() == pytest.approx(-(0.5 + 1 + 0.5 + 0))
    engine, model = build(h.Seed(0))
    h.Schedule(torch.optim.lr_scheduler.ExponentialLR(engine.state.optimizers[0], 0.5), per="epoch").attach(engine)
    engine.run(ONES, max_epochs=2)
    assert model.w.item() == -6


def test_ema_and_validate(build):
    engine, model = build(h.EMA(0.5, warmup=False), h.Validate(ONES))
    assert engine.run(ONES[:2]).metrics["valid/loss"] == -1.25 and model.w.item() == -2


def test_early_stopping(build):
    engine, _ = build(h.Validate(ONES, Every(steps=3)), h.EarlyStopping("valid/loss", 2))
    script_scores(engine, lambda step: 1.0)
    assert engine.run(ONES, max_epochs=9).iteration == 9


def test_guard_and_detect_anomaly(build):
    engine, model = build(h.GuardNonFinite(1))
    with pytest.warns(UserWarning, match="skipped"):
        assert engine.run([gradients(1), gradients(math.nan), gradients(1)]).step == 2
    assert model.w.item() == -2
    with pytest.warns(UserWarning, match="MulBackward"), pytest.raises(RuntimeError, match="returned nan"):
        build(h.DetectAnomaly())[0].run([gradients(math.nan)])


def test_to_device_seed_and_compile(build):
    graphs, backend = counting_backend()
    engine, model = build(h.ToDevice("cpu", torch.float64), h.Seed(4), h.Compile(backend=backend))
    dtypes = record(engine, Events.ITERATION_COMPLETED, lambda state: state.batch[0].dtype)
    engine.run(ONES)
    assert {*dtypes, model.w.dtype} == {torch.float64} and torch.initial_seed() == 4 and graphs and model.w.item() == -4


@pytest.mark.parametrize("wrap", [lambda loader: loader, Stream])
@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_iters": 8}, {"max_epochs": 3, "epoch_length": 3}])
def test_checkpoint_resumes_from_every_step(build, wrap, limits):
    def run(folder, stop):
        handlers = h.Seed(0), h.Checkpoint(folder), h.WarmupCosine(total_steps=20)
        engine, model = build(*handlers, model=token_model(dropout=0.2), loss_fn=token_loss, optimizer=torch.optim.Adam)
        stop_at(engine, stop)
        ends = record(engine, Events.EPOCH_COMPLETED)
        return engine.run(wrap(DataLoader(Augmented(SAMPLES), 2, shuffle=True)), **limits).step, model, ends

    steps, expected, epoch_ends = run("straight", 99)
    parts = [run("stopped", stop) for stop in range(1, steps + 2)]
    assert [step for step, _, _ in parts] == [*range(1, steps + 1), steps]
    assert [end for _, _, ends in parts for end in ends] == epoch_ends
    assert_same(parts[-1][1], expected)


def test_graceful_stop(build):
    engine, _ = build(h.GracefulStop(), h.Checkpoint("run"))
    engine.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        engine.run(ONES)
    assert Path("run/step_00000003").is_dir()


def test_the_bus_throughput_profile_and_a_users_evaluator(build):
    sink = Recorder()
    bus = h.EventBus(sink, when=Every(steps=2))
    engine, model = build(bus, h.Throughput(), h.Profile(1, 1, "traces"))
    evaluator = create_supervised_evaluator(model, {"loss": LossMetric(mean_loss)})
    bus.watch(evaluator)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: (evaluator.run(ONES), model.train()))
    engine.run(ONES)
    assert sink.series("train/loss") == {2: -0.5, 4: -2.5} and sink.series("throughput/samples") == {2: 2, 4: 4}
    assert sink.series("valid/loss", "validation") == {4: -4}
    names = [event["name"] for event in json.loads(Path("traces/rank_0.json").read_text())["traceEvents"]]
    assert names.count("ITERATION_COMPLETED/PLAN Throughput.measure") == 1


def test_ignites_own_controls_still_work(build):
    engine, model = build(h.ClipGradients(9))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), engine.interrupt)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), lambda: engine.terminate_epoch())
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=7), lambda: engine.terminate())
    ends = record(engine, Events.EPOCH_COMPLETED)
    assert [engine.run(ONES, max_epochs=3).iteration for _ in range(3)] == [2, 7, 9]
    assert ends == [4, 5, 9] and model.w.item() == -9


def test_a_gan_with_two_optimizers():
    def train(folder=None, stop=99):
        torch.manual_seed(0)
        generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.Adam(part.parameters(), lr=0.1) for part in (critic, generator)]

        def step(engine, real):
            fake = generator(torch.randn(len(real), 2))
            losses = (lambda: (critic(fake.detach()) - critic(real)).sigmoid().mean(), lambda: -critic(fake).mean())
            for optimizer, loss in zip(optimizers, losses, strict=True):
                optimizer.zero_grad()
                loss().backward()
                if folder is None:
                    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)
                optimizer.step()

        engine = StockEngine(step)
        if folder is not None:
            adopt(engine, {"generator": generator, "critic": critic}, optimizers)
            stop_at(engine.attach(h.ClipGradients(0.05), h.Checkpoint(folder)), stop)
        engine.run([x[0].float() for x, _ in DATA], max_epochs=2)
        return nn.ModuleList([generator, critic])

    train("run", stop=3)
    assert_same(train("run"), train(), 1e-6)


def test_a_step_that_accumulates_by_itself():
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = adopt(
        create_supervised_trainer(model, optimizer, mean_loss, gradient_accumulation_steps=2), model, optimizer
    )
    assert trainer.attach(h.ClipGradients(0.5)).run(ONES).step == 2 and model.w.item() == pytest.approx(-1)
    with pytest.warns(UserWarning, match="as total_steps"):
        trainer.attach(h.WarmupCosine()).run(ONES)


@pytest.mark.parametrize("kind", [StockEngine, Engine])
def test_what_cannot_be_right_shows_the_line_to_use(kind):

    model = Weight()
    trainer, line = kind(lambda engine, batch: None), r"camshaft.TrainStep\(model, optimizer, loss_fn\)"
    with pytest.raises(ValueError, match=r"adopt\(trainer"):
        h.ClipGradients(1).attach(trainer)
    adopt(trainer, model, torch.optim.SGD(model.parameters()))
    for handler in (
        h.Accumulate(2),
        h.MixedPrecision("fp16"),
        h.Shard(),
        h.TensorParallel({"w": ColwiseParallel()}, 2),
    ):
        with pytest.raises(ValueError, match=line):
            handler.attach(trainer)


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_under_a_grad_scaler_is_exact_or_refused(fused):
    model, scaler = Weight(), torch.GradScaler("cpu", 128)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=fused)

    def step(engine, batch):
        optimizer.zero_grad()
        scaler.scale(model(batch[0]).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    trainer = adopt(StockEngine(step), model, optimizer).attach(h.ClipGradients(1.0))
    if fused:
        with pytest.raises(RuntimeError, match=r"(?s)still scaled.*TrainStep"):
            trainer.run([gradients(0.5)])
    else:
        assert trainer.run([gradients(0.5), gradients(math.inf), gradients(0.5)]).step == 2
    assert model.w.item() == (0 if fused else -1)


def test_an_adopted_step_validates_on_metrics_alone_and_its_leftover_gradients_are_warned_of():
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = create_supervised_trainer(model, optimizer, mean_loss, gradient_accumulation_steps=3)
    with pytest.raises(ValueError, match="nothing to measure"):
        adopt(trainer, model, optimizer).attach(h.Validate(ONES))
    trainer.attach(h.Validate(ONES, metrics={"mean": mean_loss}), h.Checkpoint("run"))
    with pytest.warns(UserWarning, match="leftover gradients"):
        assert trainer.run(ONES).metrics["valid/mean"] == pytest.approx(-1)


def test_a_step_that_accumulates_by_itself_has_no_known_length():
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = create_supervised_trainer(model, optimizer, mean_loss, gradient_accumulation_steps=2)
    adopt(trainer, model, optimizer).attach(h.EventBus(ConsoleSink(console := io.StringIO())))
    assert trainer.run(ONES).total_steps is None
    assert console.getvalue().startswith("step 2  epoch")


@pytest.mark.parametrize("event", [Events.STEP_STARTED, Events.GRADIENTS_READY])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_skip_leaves_the_weights_of_an_optimizer_with_a_closure_unmoved(event, by_keyword):
    model = Weight()
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := (model.w - 3).square().sum()).backward()
        return loss

    trainer = StockEngine(lambda *_: optimizer.step(closure=closure) if by_keyword else optimizer.step(closure))
    adopt(trainer, model, optimizer).add_event_handler(
        event, lambda: trainer.state.iteration == 1 and trainer.state.window.skip()
    )
    weights = record(trainer, Events.ITERATION_COMPLETED, lambda _: model.w.item())
    assert trainer.run(ONES[:2]).step == 1 and weights == pytest.approx([0, 3])


def halve_the_gradients(engine):
    engine.add_event_handler(Events.GRADIENTS_READY, lambda: engine.state.window.scale_gradients(0.5))


def test_an_optimizer_that_calls_its_base_class_makes_one_update():
    class Extended(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = Weight()
    torch.optim.SGD(model.parameters())  # torch gives a class's `step` its hooks when the first instance is made
    optimizer = Extended(model.parameters(), lr=1)
    trainer = adopt(create_supervised_trainer(model, optimizer, mean_loss), model, optimizer)
    halve_the_gradients(trainer.attach(h.ClipGradients(9.0)))
    assert trainer.run([gradients(4)] * 2).metrics["train/grad_norm"] == 4 and model.w.item() == -4


def test_starting_over_after_an_interrupt_ends_the_paused_run_first(build):
    engine, model = build(h.EventBus(sink := Recorder()))
    halve_the_gradients(engine)
    with engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), engine.interrupt):
        engine.run(ONES, max_epochs=2)
    engine.state.max_epochs = None
    with pytest.warns(UserWarning, match="start over"):
        assert engine.run(ONES).step == 4 and model.w.item() == -3
    assert [each.values["status"] for each in sink.of("run_ended")] == ["FAILED", "FINISHED"]
