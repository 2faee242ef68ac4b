"""Updates of a set number of samples, and windows that are sorted by length."""

import itertools
import math
import random
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Engine as StockEngine
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, default_collate

from camshaft import Engine, Events, Every, Handler, Loader, Mixture
from camshaft.checks import check_resume, check_split
from camshaft.data.feed import whole_pass
from camshaft.data.loader import Dealer
from camshaft.data.windows import Cutter
from camshaft.distributed.layout import Layout
from camshaft.handlers import Accumulate, Checkpoint, Throughput, Validate, WarmupCosine
from camshaft.kit import run_of
from tests.losses.two_tasks import TwoHeads, adamw, plain_total, task_samples, task_step
from tests.support import (
    Augmented,
    Stream,
    assert_same,
    batched,
    plain_tokens,
    plain_training,
    record,
    stop_at,
    token_engine,
    token_loss,
    token_samples,
    weight_engine,
)

# A batch of small whole numbers can look to the loss's counter like a factor of the batch size.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft", "ignore:camshaft cannot tell how many")

SAMPLES = token_samples(23)
LENGTHS = [int((targets >= 0).sum()) for _, targets in SAMPLES]


def trimmed(samples):
    """A batch that is only as long as its longest sample."""
    inputs, targets = default_collate(samples)
    longest = int((targets >= 0).sum(1).max())
    return inputs[:, :longest], targets[:, :longest]


def ramp(step):
    return min(2 + 3 * step, 10)


def plain_windows(dataset, samples, epochs, **options):
    """The batches of one process that takes each update whole."""
    loader, steps = Loader(dataset, 1, collate_fn=lambda one: one[0], **options), itertools.count()
    for _ in range(epochs):
        left = list(loader)
        while left:
            size = samples(next(steps)) if callable(samples) else samples
            yield default_collate(left[:size])
            left = left[size:]


class ReadsAhead(Handler):
    """As `ToDevice` does on CUDA."""

    def on_attach(self, attachment):
        attachment.need_data(read_ahead=True)


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize("samples", [7, ramp])
@pytest.mark.parametrize(("batch_size", "lengths"), [(1, None), (3, None), (3, LENGTHS), (50, LENGTHS)])
def test_an_update_is_that_of_the_next_samples_whatever_the_batch_size(kind, samples, batch_size, lengths):
    engine, model = token_engine(Accumulate(samples=samples), Throughput(), optimizer=torch.optim.AdamW, kind=kind)
    totals = record(engine, Events.STEP_STARTED, lambda state: state.total_steps)
    sizes = record(engine, Events.ITERATION_STARTED, lambda state: len(state.batch[0]))
    state = engine.run(Loader(Augmented(SAMPLES), batch_size, shuffle=True, lengths=lengths, collate_fn=trimmed), 3)
    windows = list(plain_windows(Augmented(SAMPLES), samples, 3, shuffle=True))
    assert_same(model, plain_tokens(windows, optimizer=torch.optim.AdamW), 1e-11)
    assert totals == [len(windows)] * len(windows) and max(sizes) <= batch_size
    assert state.metrics["throughput/samples"] == 3 * 23


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize("samples", [7, ramp])
def test_a_resume_with_other_batch_sizes_and_workers_is_the_same_experiment(kind, samples):
    def run(folder, batch_size, stop=None, **options):
        handlers = Accumulate(samples=samples), WarmupCosine(2), ReadsAhead(), Checkpoint(folder, keep_last=1)
        engine, model = token_engine(*handlers, optimizer=torch.optim.AdamW, kind=kind)
        if stop:
            stop_at(engine, stop)
        engine.run(Loader(Augmented(SAMPLES), batch_size, shuffle=True, collate_fn=trimmed, **options), 3)
        return model

    run("run", 2, stop=2, lengths=LENGTHS)
    run("run", 5, stop=4)  # the first epoch's end
    run("run", 3, stop=9, lengths=LENGTHS, num_workers=2, persistent_workers=True)
    assert_same(run("run", 1), run("straight", 23), 1e-11)
    assert len(list(Path("run").glob("step_*"))) == 1


def pairs(indices):
    return torch.tensor(indices, dtype=torch.float32), torch.ones(len(indices))


def windows_of(engine):
    """Each window's batches, as lists of numbers."""
    windows = []
    engine.add_event_handler(Events.STEP_STARTED, lambda: windows.append([]))
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: windows[-1].append(engine.state.batch[0].int().tolist()))
    return windows


def samples_of(windows):
    return [sorted(itertools.chain(*window)) for window in windows]


def by_the_rules(size, batch_size, samples, drop_last, epoch_length, limits):
    """Each update's samples, found one batch at a time."""
    windows, at, epoch, done, iteration = [], 0, 0, 0, 0
    steps, epochs, iterations = (limits.get(name, math.inf) for name in ("max_steps", "max_epochs", "max_iters"))
    while len(windows) < steps and epoch < epochs and iteration < iterations:
        wanted = samples(len(windows)) if callable(samples) else samples
        if at == size or (drop_last and at + wanted > size):
            at, epoch = 0, epoch + (epoch_length is None)
            continue
        start, stop = at, min(at + wanted, size)
        while at < stop and done != epoch_length and iteration < iterations:
            at, done, iteration = min(at + batch_size, stop), done + 1, iteration + 1
        windows.append(list(range(start, at)))
        if done == epoch_length:
            epoch, done = epoch + 1, 0
    return windows


LIMITS = st.fixed_dictionaries(
    {}, optional={"max_steps": st.integers(1, 30), "max_epochs": st.integers(1, 6), "max_iters": st.integers(1, 40)}
).filter(bool)


@given(
    size=st.integers(10, 25),
    batch_size=st.integers(1, 5),
    samples=st.integers(1, 10) | st.just(ramp),
    epoch_length=st.none() | st.integers(1, 12),
    limits=LIMITS,
    flags=st.tuples(*[st.booleans()] * 3),
    stop=st.integers(1, 8),
)
def test_windows_and_the_runs_length_follow_the_rules(size, batch_size, samples, epoch_length, limits, flags, stop):
    drop_last, is_sorted, ahead = flags
    engine, _ = weight_engine(Accumulate(samples=samples), *[ReadsAhead()] * ahead)
    windows, totals = windows_of(engine), record(engine, Events.STEP_STARTED, lambda state: state.total_steps)
    lengths = [index * 7 % 5 for index in range(size)] if is_sorted else None
    loader = Loader(range(size), batch_size, drop_last=drop_last, lengths=lengths, collate_fn=pairs)
    stop_at(engine, stop)
    while not engine.run(loader, epoch_length=epoch_length, **limits).finished:
        pass
    expected = by_the_rules(size, batch_size, samples, drop_last, epoch_length, limits)
    assert samples_of(windows) == expected and set(totals) == {len(expected)}
    assert all(len(window) == math.ceil(len(each) / batch_size) for window, each in zip(windows, expected, strict=True))


@given(
    size=st.integers(5, 25),
    batch_size=st.integers(1, 5),
    batches=st.integers(1, 4),
    epoch_length=st.none() | st.integers(1, 12),
    limits=LIMITS,
    flags=st.tuples(*[st.booleans()] * 2),
    stop=st.integers(1, 8),
)
def test_lengths_leave_each_update_of_n_batches_its_samples(
    size, batch_size, batches, epoch_length, limits, flags, stop
):
    def run(lengths):
        engine, _ = weight_engine(Accumulate(batches), *[ReadsAhead()] * flags[0])
        windows = windows_of(engine)
        loader = Loader(range(size), batch_size, shuffle=True, drop_last=flags[1], lengths=lengths, collate_fn=pairs)
        stop_at(engine, stop)
        while not engine.run(loader, epoch_length=epoch_length, **limits).finished:
            pass
        return windows

    windows = run(range(size))
    assert samples_of(windows) == samples_of(run(None))
    if epoch_length is None:  # otherwise a window may hold the end of one pass and the start of the next
        assert [list(itertools.chain(*each)) for each in windows] == [each[::-1] for each in samples_of(windows)]


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"max_epochs": 10**9}, 4 * 10**9),
        ({"max_iters": 10**10 + 3}, 4 * 10**9 + 1),
        ({"max_epochs": 10**9, "epoch_length": 5}, 2 * 10**9),
    ],
)
def test_a_very_long_runs_length_is_found_at_once(options, total):
    engine, _ = weight_engine(Accumulate(samples=6))  # windows of 3, 3, 3 and 1 batches
    stop_at(engine, 1)
    assert engine.run(Loader(range(20), 2, collate_fn=pairs), **options).total_steps == total


def test_a_skipped_update_counts_as_a_step_of_the_ramp_so_the_runs_length_holds():
    def run(stop):
        engine, _ = weight_engine(Accumulate(samples=ramp), Checkpoint("run"))
        engine.add_event_handler(
            Events.STEP_STARTED, lambda: engine.state.batch[0][0] == 2 and engine.state.window.skip()
        )
        stop_at(engine, stop)
        return windows_of(engine), engine.run(Loader(range(30), 3, collate_fn=pairs))

    (before, _), (after, state) = run(2), run(99)
    assert list(map(len, samples_of(before + after))) == [2, 5, 8, 10, 5]
    assert (state.step, state.skipped_steps, state.total_steps) == (4, 1, 5)


def test_a_schedule_ends_at_its_minimum_on_a_ramp():
    engine, _ = weight_engine(Accumulate(samples=ramp), WarmupCosine(1, min_lr=0.25))
    rates = record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.metrics["train/lr"])
    engine.run(Loader(range(30), 4, collate_fn=pairs), 2)
    assert len(rates) == 8 and rates[-2] > rates[-1] == 0.25


def test_an_epoch_that_is_cut_short_keeps_the_ramp_and_the_plan_through_a_resume():
    def run(folder, batch_size, stop=99):
        engine, model = weight_engine(Accumulate(samples=ramp), WarmupCosine(1), Checkpoint(folder))
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), engine.terminate_epoch)
        stop_at(engine, stop)
        windows = windows_of(engine)
        engine.run(Loader(range(30), batch_size, collate_fn=pairs), 2)
        return list(map(len, samples_of(windows))), model

    (before, _), (after, model), (sizes, straight) = run("run", 2, 3), run("run", 3), run("straight", 30)
    assert before + after == sizes == [2, 5, 8, 10, 10, 2]
    assert_same(model, straight, 1e-4)


@pytest.mark.parametrize("samples", [5, ramp])
def test_it_works_with_counts(samples):
    data, model, plain = task_samples(23), TwoHeads(), TwoHeads()
    Engine(task_step(model)).attach(Accumulate(samples=samples)).run(Loader(data, 2, lengths=LENGTHS), 2)
    assert_same(model, plain_training(plain, adamw(plain), plain_windows(data, samples, 2), loss_fn=plain_total), 1e-11)


def test_the_batch_that_is_read_ahead_is_the_next_one():
    engine, _ = weight_engine(Accumulate(samples=5), ReadsAhead())
    seen = record(engine, Events.ITERATION_STARTED, lambda state: (state.batch, run_of(engine).upcoming_batch))
    engine.run(Loader(range(12), 2, lengths=range(12), collate_fn=pairs))
    assert len(seen) == 7 and all(now[1] is later[0] for now, later in itertools.pairwise(seen))


@pytest.mark.parametrize("samples", [7, ramp])
@pytest.mark.parametrize(
    ("limits", "epoch_length"), [({"max_epochs": 3}, None), ({"max_iters": 29}, None), ({"max_epochs": 3}, 6)]
)
def test_a_stock_engine_that_is_stopped_and_run_again_follows_the_rules(samples, limits, epoch_length):
    engine, _ = weight_engine(Accumulate(samples=samples), kind=StockEngine)
    windows, loader = windows_of(engine), Loader(range(18), 2, lengths=range(18), collate_fn=pairs)
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(every=2), engine.request_stop)
    engine.run(loader, epoch_length=epoch_length, **limits)
    while not run_of(engine).state.finished:
        engine.run(loader)
    assert samples_of(windows) == by_the_rules(18, 2, samples, False, epoch_length, limits)


def test_a_ramp_that_fails_beyond_the_run_is_told_why_it_was_asked():
    with pytest.raises(IndexError, match="asked ahead of time"):
        weight_engine(Accumulate(samples=[2, 4].__getitem__))[0].run(Loader(range(9), 2, collate_fn=pairs), max_steps=2)


def test_a_stock_engine_goes_on_by_samples_once_accumulate_is_attached():
    engine, _ = weight_engine(Throughput(), kind=StockEngine)
    windows, loader = windows_of(engine), Loader(range(12), 2, collate_fn=pairs)
    engine.run(loader, max_iters=2)
    Accumulate(samples=3).attach(engine)
    engine.run(loader, max_iters=6)
    assert samples_of(windows) == [[0, 1], [2, 3], [4, 5, 6], [7, 8, 9]]


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize("data", [batched(SAMPLES, 2), DataLoader(SAMPLES, 2), Stream(batched(SAMPLES, 2))])
def test_other_data_is_refused_with_remedies_that_work(data, kind):
    engine, _ = token_engine(Accumulate(samples=6), kind=kind)
    with pytest.raises(TypeError, match=rf"not a {type(data).__name__}. Pass Loader\(dataset.*Accumulate\(n\)"):
        engine.run(data)
    assert engine.state.iteration == 0
    for handler, remedy in ((Accumulate(samples=6), Loader(SAMPLES, 2)), (Accumulate(3), data)):
        engine, model = token_engine(handler, kind=kind)
        engine.run(remedy)
        assert_same(model, plain_tokens(batched(SAMPLES, 6)), 1e-12)


@pytest.mark.parametrize("kind", [Engine, StockEngine])
def test_ignites_bare_counters_are_refused(kind):
    engine, _ = token_engine(Accumulate(samples=6), kind=kind)
    engine.load_state_dict({"iteration": 3, "max_epochs": 2, "epoch_length": 12})
    with pytest.raises(ValueError, match="Resume with camshaft's Checkpoint"):
        engine.run(Loader(SAMPLES, 2))


def test_ignites_set_data_is_refused():
    engine, _ = token_engine(Accumulate(samples=6), kind=StockEngine)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: engine.set_data(Loader(SAMPLES, 3)))
    with pytest.raises(NotImplementedError, match="Accumulate must know"):
        engine.run(Loader(SAMPLES, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "n must be a whole number"),
        ({"n": 2, "samples": 4}, "not both"),
        ({"samples": 0}, "samples must be a whole number"),
        ({"samples": "8"}, "samples must be a whole number"),
        ({"samples": lambda step: 4 + step / 2}, r"samples\(0\) must return a whole number, not 4.0"),
        ({"samples": lambda step: 2 - step}, r"samples\(2\) must return at least 1"),
        ({"samples": lambda step: random.randrange(1, 2**40)}, "two different answers"),
        ({"samples": 24}, "samples is 24, but the dataset has 23"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(options, message):
    steps = []
    with pytest.raises((TypeError, ValueError), match=message):
        engine, _ = token_engine(Accumulate(**options))
        steps = record(engine, Events.STEP_STARTED)
        engine.run(Loader(SAMPLES, 2, drop_last=options.get("samples") == 24), 2)
    assert not steps


@pytest.mark.parametrize("limits", [{"max_epochs": 6}, {"max_steps": 5}, {"max_iters": 40}])
def test_a_ramp_that_outgrows_the_dataset_is_refused_before_the_first_step(limits):
    def growing(step):
        return 10 * (step + 1)

    def run(samples, drop_last, **limits):
        engine, _ = weight_engine(Accumulate(samples=samples))
        states.append(engine.state)
        return engine.run(Loader(range(41), 4, drop_last=drop_last, collate_fn=pairs), **limits).step

    states = []
    with pytest.raises(ValueError, match=r"samples\(4\) is 50, but the dataset has 41"):
        run(growing, True, **limits)
    assert states[0].step == 0
    assert run(lambda step: min(growing(step), 41), True, **limits) > 4 and run(growing, False, **limits) > 4
    assert run(growing, True, max_steps=4) == run(growing, True, max_epochs=3) == 4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: Mixture([inner, range(5)], [1, 1], 20),
        lambda inner: Subset(ConcatDataset([range(5), inner]), range(20)),
        lambda inner: StackDataset(x=inner),
    ],
)
def test_a_resume_warns_of_other_weights_of_an_inner_mixture(wrap, tmp_path):
    def run(weights, steps):
        data = Loader(wrap(Mixture([range(9), range(9)], weights, 20)), 4, collate_fn=lambda _: pairs([1]))
        weight_engine(Checkpoint(tmp_path))[0].run(data, max_steps=steps)

    run([9, 1], 1)
    with pytest.warns(UserWarning, match=r"mixture\.weights was 9, 1, and is now 1, 9"):
        run([1, 9], 2)


def test_the_checks_of_the_promises_take_it():
    def build():
        return token_engine(Accumulate(samples=7))[0], Loader(SAMPLES, 3, lengths=LENGTHS, collate_fn=trimmed)

    with warnings.catch_warnings(action="ignore"):
        assert check_split(build).ok and check_resume(build, steps=2).ok


@given(st.integers(1, 60), st.integers(1, 6), st.integers(1, 7), st.booleans(), st.booleans(), st.randoms())
def test_the_ranks_shares_make_up_the_window(size, batch_size, ranks, by_samples, is_sorted, generator):
    cutter = Cutter(size + 3, batch_size, ranks, False, size if by_samples else None)
    span, lengths = cutter.span(3), np.array([generator.randrange(9) for _ in range(size)]) if is_sorted else None
    shares = [cutter.share(span, rank, lengths) for rank in range(ranks)]
    batches = list(itertools.chain(*shares))
    assert sorted(itertools.chain(*batches)) == list(range(3, size + 3))
    assert all(0 < len(batch) <= batch_size for batch in batches)
    assert list(map(len, shares)) == [len(range(rank, cutter.batches_in(span), ranks)) for rank in range(ranks)]
    assert len(shares[0]) == span.rounds == math.ceil(size / (batch_size * ranks))


def padded_work(lengths, ranks, *, is_sorted):
    """For each window of 64 and each rank, the tokens of its padded batches of 8."""
    cutter = Cutter(len(lengths), 8, ranks, True, 64)
    for span in cutter.spans(cutter.span(0)):
        own = lengths[span.start : span.stop] if is_sorted else None
        shares = [cutter.share(span, rank, own) for rank in range(ranks)]
        yield [sum(len(batch) * lengths[list(batch)].max() for batch in share) for share in shares]


def test_real_paragraphs_need_half_of_the_padded_tokens_and_the_ranks_are_balanced():
    lengths = np.array([min(len(each), 512) for each in "\n\n".join(topics.values()).split("\n\n")])
    np.random.RandomState(0).shuffle(lengths)
    unsorted, alone = (np.sum(list(padded_work(lengths, 1, is_sorted=flag))) for flag in (False, True))
    two = np.array(list(padded_work(lengths, 2, is_sorted=True)))
    assert two.sum() == alone < 0.5 * unsorted
    assert two.max(1).sum() < 1.05 * alone / 2  # dealt in turn, the first rank would have 1.2 of its share


@pytest.mark.parametrize("drop_last", [False, True])
def test_in_a_plain_loop_each_batch_keeps_its_samples(drop_last):
    plain, by_length = (
        [batch.tolist() for batch in Loader(range(23), 4, shuffle=True, drop_last=drop_last, lengths=lengths)]
        for lengths in (None, range(23))
    )
    assert by_length == [sorted(batch, reverse=True) for batch in plain]


def test_a_validation_is_sorted_throughout_and_scores_each_sample_once():
    data = Loader(SAMPLES, 4, lengths=LENGTHS, collate_fn=trimmed)
    engine, model = token_engine(Validate(data, Every(steps=1)))
    shapes = record(engine, Events.VALIDATION_FORWARD_STARTED, lambda state: tuple(state.batch[1].shape))
    loss = engine.run(batched(SAMPLES, 23)).metrics["valid/loss"]
    inputs, targets = default_collate(SAMPLES)
    assert loss == pytest.approx(token_loss(model(inputs), targets).item(), abs=1e-12)
    widths = [width for _, width in shapes]
    assert sorted(widths, reverse=True) == sorted(LENGTHS, reverse=True)[::4] != widths


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (range(23), {"lengths": LENGTHS, "shuffle": True, "num_workers": 1}),
        (range(23), {"lengths": LENGTHS, "drop_last": True}),
        (range(23), {"lengths": LENGTHS, "weights": LENGTHS}),
        (Mixture([range(5), range(10, 14)], [1, 2], 23), {"lengths": LENGTHS}),
    ],
)
def test_a_whole_pass_tells_its_batches_indices(dataset, options):
    loader = Loader(dataset, 4, **options)
    batches = [batch.tolist() for batch, _ in whole_pass(loader, Layout(), may_idle=True)]
    assert batches == [[dataset[index] for index in batch] for batch in Dealer(loader).indices()]
    unsorted = Loader(dataset, 4, **options | {"lengths": None})
    assert sorted(itertools.chain(*batches)) == sorted(torch.cat(list(unsorted)).tolist())
