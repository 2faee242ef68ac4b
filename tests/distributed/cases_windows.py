"""One batch size on any number of ranks."""

import itertools
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Subset, default_collate

from camshaft import Engine, Events, Every, Loader, Mixture, TrainStep, evaluate
from camshaft.distributed.layout import Layout
from camshaft.ensemble import CRPSLoss
from camshaft.handlers import Accumulate, ClipGradients, EnsembleGather, GradientSync, Seed, Shard, Validate
from tests.data.test_windows import LENGTHS, SAMPLES, ReadsAhead, pairs, plain_windows, ramp, samples_of, trimmed
from tests.distributed.harness import case, rank, world
from tests.ensemble.forecasts import Members, forecasts, optimizer_for, train_plainly
from tests.losses.two_tasks import TwoHeads, adamw, plain_total, task_samples, task_step
from tests.support import (
    Augmented,
    assert_same,
    batched,
    plain_tokens,
    plain_training,
    record,
    token_engine,
    token_loss,
    weight_engine,
)


def one_process(dataset, samples, epochs, **options):
    with patch("camshaft.data.loader.current_layout", Layout):
        return list(plain_windows(dataset, samples, epochs, **options))


@case(2, 3, ddp=GradientSync, shard=lambda: Shard(nn.Linear))
def any_ranks_take_the_update_of_one_process(sync):
    mixture = Mixture([SAMPLES[:9], SAMPLES[9:]], [3, 1], 23)
    for dataset, samples, batch_size, lengths, options in (
        (Augmented(SAMPLES), 7, 1, None, {"shuffle": True}),  # in each window, some rank has a round with no sample
        (Augmented(SAMPLES), ramp, 2, LENGTHS, {"weights": LENGTHS}),
        (mixture, 11, 2, LENGTHS, {}),  # the last window is one sample
    ):
        handlers = sync(), Accumulate(samples=samples), ReadsAhead()
        engine, model = token_engine(*handlers, optimizer=torch.optim.AdamW)
        state = engine.run(Loader(dataset, batch_size, lengths=lengths, collate_fn=trimmed, **options), 2)
        windows = one_process(dataset, samples, 2, **options)
        assert_same(model, plain_tokens(windows, optimizer=torch.optim.AdamW), 1e-11)
        assert state.step == state.total_steps == len(windows)


@case(3)
def counts_and_ranks_with_no_sample_at_all():
    data = task_samples(11)
    for samples in (2, 7):
        model, plain = TwoHeads(), TwoHeads()
        Engine(task_step(model)).attach(GradientSync(), Accumulate(samples=samples)).run(Loader(data, 1))
        assert_same(model, plain_training(plain, adamw(plain), batched(data, samples), loss_fn=plain_total), 1e-11)


def everyones_windows(data, *handlers, **limits):
    engine, _ = weight_engine(*handlers)
    seen = record(engine, Events.FORWARD_STARTED, lambda s: (s.step, [] if s.filler else s.batch[0].int().tolist()))
    state = engine.run(data, **limits)
    dist.all_gather_object(everyones := [None] * world(), seen)
    assert state.step == state.total_steps
    return samples_of([[b for at, b in itertools.chain(*everyones) if at == step] for step in range(state.step)])


@case(2)
def what_is_dropped_or_cut_short():
    def windows(samples, *, uneven="fill", drop_last=False, **limits):
        data = Loader(range(12), 2, drop_last=drop_last, lengths=range(12), collate_fn=pairs)
        found = everyones_windows(data, GradientSync(uneven), Accumulate(samples=samples), **limits)
        assert all(each == list(range(each[0], each[-1] + 1)) for each in found)
        return [(each[0], len(each)) for each in found]

    assert windows(5, drop_last=True) == [(0, 5), (5, 5)]
    assert windows(11, uneven="stop") == [(0, 11), (11, 1)]
    assert windows(5, max_iters=3) == [(0, 5), (5, 4)]
    assert windows(5, epoch_length=3, max_epochs=2) == [(0, 5), (5, 4), (9, 3), (0, 5)]


@case(3, fill="fill", stop="stop")
def lengths_leave_each_update_of_n_batches_its_samples(uneven):
    def windows(lengths, **limits):
        data = Loader(range(21), 2, shuffle=True, lengths=lengths, collate_fn=pairs)
        with warnings.catch_warnings(action="ignore"):
            return everyones_windows(data, GradientSync(uneven), Accumulate(2), max_epochs=2, **limits)

    assert windows(range(21)) == windows(None)
    assert windows(range(21), epoch_length=5) == windows(None, epoch_length=5)


@case(2, 3)
def a_sorted_validation_scores_each_sample_once():
    valid = Loader(SAMPLES, 4, lengths=LENGTHS, collate_fn=trimmed)
    engine, _ = token_engine(Shard(nn.Linear), Validate(valid, Every(steps=1)), Accumulate(samples=23))
    loss = engine.run(Loader(SAMPLES, 4)).metrics["valid/loss"]
    inputs, targets = default_collate(SAMPLES)
    assert loss == pytest.approx(token_loss(plain_tokens([(inputs, targets)])(inputs), targets).item(), abs=1e-11)


@case(2)
def loaders_that_differ_are_refused():
    def loader(dataset=range(12), batch_size=2, **options):
        return Loader(dataset, batch_size, collate_fn=pairs, **options)

    def train(data, samples=4):
        return weight_engine(GradientSync(), Accumulate(samples=samples))[0].run(data).step

    own, uneven = rank(), [1 + rank(), *[1] * 11]
    for data, difference in (
        (loader(batch_size=2 + own), "batch_size is 2 on rank 0 and 3 on rank 1"),
        (loader(shuffle=True, seed=own), "seed is 0"),
        (loader(weights=[1] * 12, seed=own), "seed is 0"),
        (loader(shuffle=bool(own)), "shuffle is False"),
        (loader(drop_last=bool(own)), "drop_last is False"),
        (loader(range(12 + own)), r"len\(dataset\) is 12"),
        (loader(lengths=uneven), "lengths is 12 numbers"),
        (loader(weights=uneven), "weights is 12 numbers"),
        (loader(Subset(Mixture([range(12)], [1], 12, seed=own), range(12))), "dataset.dataset.seed is 0"),
        ([pairs([1])] if own else loader(), "a Loader on rank 0 and no Loader on rank 1"),
    ):
        with pytest.raises(ValueError, match=difference):
            train(data)
    for samples in (4 + own, lambda step: 4 + own * (step > 100)):
        with pytest.raises(ValueError, match="samples is"):
            train(loader(), samples)
    model = token_engine()[1]
    with pytest.warns(UserWarning, match="batch_size is 2"):
        evaluate(model, Loader(SAMPLES, 2 + own), token_loss)
    with pytest.warns(UserWarning, match="batch_size is 2"):
        token_engine(GradientSync(), Validate(Loader(SAMPLES, 2 + own)))[0].run(Loader(SAMPLES, 12))
    assert train(loader(range(own, 12 + own), seed=own)) == 3


@case(2)
def each_run_gives_its_timeout_to_the_groups_of_earlier_ones():
    for seconds in (900, 1800):
        state = weight_engine(GradientSync(timeout=seconds))[0].run(Loader(range(2), 1, collate_fn=pairs))
        for group in (dist.group.WORLD, *state.layout.mesh.get_all_groups()):
            timeout = group._get_backend(torch.device("cpu")).options._timeout  # noqa: SLF001
            assert timeout.total_seconds() == seconds


@case(2, 4)
def an_ensembles_ranks_count_as_one():
    data, model = [(x, y[:1]) for x, y in forecasts(12)], Members(slice(rank() % 2 * 2, rank() % 2 * 2 + 2))
    step = TrainStep(model, optimizer_for(model), CRPSLoss(alpha=1), forward=lambda m, b: (m(b[0]), b[1][:, 0]))
    handlers = EnsembleGather(2), GradientSync(), Seed(0), ClipGradients(0.2), Accumulate(samples=5)
    Engine(step).attach(*handlers).run(Loader(data, 2, lengths=range(12)))
    assert_same(model, train_plainly(batched(data, 5)), 1e-11)
