"""A loss of several means, each over its own count."""

import warnings

import pytest
import torch
from ignite.engine import Engine as StockEngine

from camshaft import Engine, Events, Every, Loader, State, TrainStep
from camshaft.checks import check_split
from camshaft.handlers import Accumulate, Checkpoint, EventBus, MixedPrecision, Validate
from camshaft.kit import Means
from tests.losses.two_tasks import TwoHeads, adamw, counts, plain_total, task_samples, task_step, two_means
from tests.support import Recorder, Stream, assert_same, batched, from_the_docs, plain_training, stop_at

SAMPLES = task_samples(23)


def plain(size, samples=SAMPLES, epochs=1):
    model = TwoHeads(samples[0][0].dtype)
    return plain_training(model, adamw(model), batched(samples, size), loss_fn=plain_total, epochs=epochs)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize("wrap", [lambda loader: loader, list, Stream])
@pytest.mark.parametrize("window", [1, 2, 5])
def test_the_update_is_exact_across_resumes(kind, wrap, window):
    for stop in (1, 3, 99):
        engine = kind(task_step(model := TwoHeads()))
        for handler in (Accumulate(window), Checkpoint("run")):
            handler.attach(engine)
        stop_at(engine, stop)
        engine.run(wrap(Loader(SAMPLES, 2)), max_epochs=2)
    assert_same(model, plain(2 * window, epochs=2), 1e-12)


def test_under_fp16_and_with_a_limit_within_a_window():
    samples = task_samples(23, torch.float32)
    engine = Engine(task_step(model := TwoHeads(torch.float32))).attach(Accumulate(3), MixedPrecision("fp16"))
    engine.run(Stream(batched(samples, 2)), max_iters=8)
    assert_same(model, plain(6, samples[:16]), 1e-3)


def test_a_two_pass_step_is_counted_alike_however_it_is_split():
    models = TwoHeads(), TwoHeads()
    for model, (window, size) in zip(models, [(1, 6), (3, 2)], strict=True):
        Engine(task_step(model, from_the_docs("SAM"))).attach(Accumulate(window)).run(batched(SAMPLES, size))
    assert_same(*models, 1e-12)


@pytest.mark.parametrize("stated", [True, False])
def test_each_term_is_reported_over_its_own_count_and_the_loss_is_their_sum(stated):
    model, sink = TwoHeads(), Recorder()
    step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), two_means, counts=counts if stated else None)
    engine = Engine(step).attach(Accumulate(2), Validate(batched(SAMPLES, 3)), EventBus(sink, when=Every(epochs=1)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        metrics = engine.run(batched(SAMPLES, 2)).metrics
    assert ["counts=lambda" in str(each.message) for each in caught] == ([] if stated else [True])
    ((inputs, targets),) = batched(SAMPLES, 23)
    expected = {name: mean.item() for name, mean in two_means(model(inputs), targets).items()}
    for name, value in {**expected, "loss": sum(expected.values())}.items():
        assert [sink.series(f"train/{name}")[6], metrics[f"valid/{name}"]] == pytest.approx([value] * 2, abs=1e-12)


@pytest.mark.parametrize("stated", [True, False])
def test_check_split_advises_counts_and_passes_with_them(stated):
    def build():
        model = TwoHeads()
        return Engine(TrainStep(model, adamw(model), two_means, counts=counts if stated else None)), Loader(SAMPLES, 15)

    report = check_split(build)
    assert report.ok if stated else "counts=lambda batch" in report.cause


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda batch: {"box": 1}, r"counts names \['box'\], but the loss has \['box', 'label'\]"),
        (lambda batch: {"box": 1, "label": 1, "mask": 1}, "Give one count for each"),
        (lambda batch: {"box": -1, "label": 1}, "at least 0"),
        (lambda batch: {"box": batch[1][1], "label": 1}, "counts must return a number"),
        (lambda batch: None, "counts must return a number"),
    ],
)
def test_bad_counts(wrong, message):
    model = TwoHeads()
    with pytest.raises(ValueError, match=message):
        Engine(TrainStep(model, adamw(model), two_means, counts=wrong)).run(batched(SAMPLES, 2))


def test_counting_a_window_first_cannot_follow_set_data():
    engine = StockEngine(task_step(TwoHeads()))
    Accumulate(2).attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: engine.set_data([]))
    with pytest.raises(NotImplementedError, match="A step with counts= must know"):
        engine.run(batched(SAMPLES, 2))


def test_a_mean_whose_count_is_a_tensor_of_zero_is_left_out():
    means = Means()
    means.add({"box": torch.tensor(torch.nan)}, torch.tensor(0))
    means.add({"label": 2.0}, torch.tensor(3))
    assert means.over_ranks(State().layout) == Means(means.totals()).on_device() == {"label": 2}
