"""Each of ignite's handlers gives on our engine what it gives on a stock one."""

import io
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from ignite import handlers as ih
from ignite.engine import Engine as StockEngine
from ignite.engine import Events
from ignite.metrics import Accuracy, Loss, RunningAverage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from camshaft import Engine
from camshaft.handlers import Checkpoint
from tests.support import Stream, batched, record, token_engine, token_loss, token_samples

DATA = batched([(x[0], y[0]) for x, y in token_samples(10)], 2)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def loss_of(output):
    return output["loss"]


@scenario
def metrics(engine, model, folder):
    Accuracy().attach(engine, "accuracy")
    Loss(token_loss).attach(engine, "loss")
    RunningAverage(output_transform=loss_of).attach(engine, "running")
    seen = record(
        engine, Events.EPOCH_COMPLETED, lambda state: [state.metrics[k] for k in ("accuracy", "loss", "running")]
    )
    engine.run(DATA, max_epochs=2)
    return seen


@scenario
def progress_bar(engine, model, folder):
    screen = io.StringIO()
    ih.ProgressBar(persist=True, file=screen, mininterval=0).attach(engine, output_transform=loss_of)
    engine.run(DATA, max_epochs=2)
    return sorted(set(re.findall(r"Epoch \[\d/2\]: \[\d/5\]", screen.getvalue())))


@scenario
def parameter_schedulers(engine, model, folder):
    optimizer = engine._process_function.optimizers[0]
    engine.add_event_handler(Events.ITERATION_STARTED, ih.CosineAnnealingScheduler(optimizer, "lr", 0.3, 0.01, 4))
    engine.run(DATA, max_epochs=2)
    return model[0].weight.tolist()


@scenario
def ema_handler(engine, model, folder):
    ema = ih.EMAHandler(model, momentum=0.3)
    ema.attach(engine)
    engine.run(DATA, max_epochs=2)
    return ema.ema_model[0].weight.tolist()


@scenario
def early_stopping(engine, model, folder):
    evaluator = type(engine)(lambda engine, batch: None)
    evaluator.add_event_handler(Events.COMPLETED, ih.EarlyStopping(2, lambda _: 1.0, engine))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1]))
    return engine.run(DATA, max_epochs=9).epoch


@scenario
def checkpoint(engine, model, folder):
    saver = ih.Checkpoint({"model": model, "trainer": engine}, folder, n_saved=9)
    engine.add_event_handler(Events.EPOCH_COMPLETED, saver)
    engine.run(DATA, max_epochs=3)
    again, model = token_engine(kind=type(engine))
    ih.Checkpoint.load_objects({"model": model, "trainer": again}, sorted(Path(folder).iterdir())[0])
    iterations = record(again, Events.ITERATION_STARTED, lambda state: (state.epoch, state.iteration))
    again.run(DATA)
    return iterations, dict(engine.state_dict()), model[0].weight.tolist()


@scenario
def terminate_on_nan(engine, model, folder):
    engine.add_event_handler(Events.ITERATION_COMPLETED, ih.TerminateOnNan())
    seen = record(engine, Events.TERMINATE | Events.EPOCH_COMPLETED | Events.COMPLETED, lambda state: state.iteration)
    engine.run([DATA[0], (DATA[1][0] * math.nan, DATA[1][1]), DATA[2]], max_epochs=2)
    return seen, engine.should_terminate


@scenario
def time_limit_and_timer(engine, model, folder):
    clock = SimpleNamespace(time=lambda: float(engine.state.iteration))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ignite.handlers.time_limit.time", clock)
        patch.setattr("ignite.handlers.timing.perf_counter", clock.time)
        timer = ih.Timer(average=True).attach(engine, step=Events.ITERATION_COMPLETED)
        engine.add_event_handler(Events.ITERATION_COMPLETED, ih.TimeLimit(6))
        state = engine.run(DATA, max_epochs=9)
    return state.iteration, timer.step_count, timer.total, [time > 0 for time in state.times.values()]


@scenario
def basic_time_profiler(engine, model, folder):
    profiler = ih.BasicTimeProfiler()
    profiler.attach(engine)
    engine.run(DATA, max_epochs=2)
    return (
        list(profiler.get_results()),
        (profiler.processing_times > 0).tolist(),
        (profiler.dataflow_times > 0).tolist(),
    )


@scenario
def handlers_time_profiler(engine, model, folder):
    profiler = ih.HandlersTimeProfiler()
    profiler.attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED, loss_of, {"loss": 1})
    engine.run(DATA, max_epochs=2)
    rows = [row[:2] for row in profiler.get_results() if row[0] in ("loss_of", "Processing", "Dataflow")]
    return (
        rows,
        len(profiler.event_handlers_times[Events.ITERATION_COMPLETED]["loss_of"]),
        len(profiler.processing_times),
    )


@scenario
def lr_finder(engine, model, folder):
    finder, results = ih.FastaiLRFinder(), []
    to_save = {"model": model, "optimizer": engine._process_function.optimizers[0]}
    for iterations in (3, 12):
        with finder.attach(engine, to_save, loss_of, iterations, end_lr=1e3, diverge_th=1e3) as searching:
            searching.run(DATA)
        results.append(finder.get_results())
    return results, engine.run(DATA, max_epochs=2).iteration, model[0].weight.tolist()


@scenario
def tensorboard_logger(engine, model, folder):
    with ih.TensorboardLogger(folder) as logger:
        logger.attach_output_handler(engine, Events.ITERATION_COMPLETED(every=2), "train", output_transform=loss_of)
        engine.run(DATA, max_epochs=2)
    return [(point.step, point.value) for point in EventAccumulator(folder).Reload().Scalars("train/output")]


@scenario
def mlflow_logger(engine, model, folder):
    import mlflow

    logger = ih.MLflowLogger(f"sqlite:///{Path('mlflow.db').absolute()}")
    run_id = mlflow.active_run().info.run_id
    try:
        logger.attach_output_handler(engine, Events.ITERATION_COMPLETED(every=2), "train", output_transform=loss_of)
        engine.run(DATA, max_epochs=2)
        return [(point.step, point.value) for point in mlflow.MlflowClient().get_metric_history(run_id, "train output")]
    finally:
        logger.close()
        mlflow.set_tracking_uri(None)


@scenario
def streams_and_epoch_length(engine, model, folder):
    seen = record(
        engine, Events.ITERATION_COMPLETED, lambda state: (state.epoch, state.iteration, state.output["loss"].item())
    )
    lengths = record(engine, Events.EPOCH_COMPLETED, lambda state: state.epoch_length)
    engine.run(Stream(DATA), max_epochs=2)
    engine.state.max_epochs = None
    engine.run(DATA, max_epochs=3, epoch_length=3)
    return seen, lengths


@pytest.mark.filterwarnings("ignore:Run completed without loss diverging")
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_gives_what_it_gives_on_a_stock_engine(name):
    stock, ours = (
        SCENARIOS[name](*token_engine(kind=kind), folder) for kind, folder in ((StockEngine, "a"), (Engine, "b"))
    )
    assert stock and ours == stock


def test_an_epoch_metric_in_extra_covers_the_whole_of_a_resumed_epoch():
    def run(folder, steps):
        loss = Loss(token_loss)
        engine, _ = token_engine(Checkpoint(folder, extra={"loss": loss}))
        loss.attach(engine, "loss")
        return engine.run(DATA, max_steps=steps).metrics.get("loss")

    run("stopped", 2)
    assert run("stopped", 5) == run("straight", 5) == run("straight", 5)
