"""Ranks whose batches, used weights or buffers differ."""

import math
import operator
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from camshaft import Engine, Events, Handler, Loader, Phase, TrainStep, on
from camshaft.handlers import Accumulate, ClipGradients, GradientSync, GuardNonFinite, MixedPrecision, Shard, Validate
from camshaft.kit import same_on_all_ranks
from tests.distributed.harness import case, rank, world
from tests.handlers.test_skipped_buffers import MODELS, batches
from tests.losses.two_tasks import TwoHeads, adamw, plain_total, task_samples, task_step
from tests.support import Stream, assert_same, batched, from_the_docs, plain_training

MSE = nn.MSELoss()
SYNCS = {
    "ddp": lambda: GradientSync(find_unused_parameters=True),
    "shard": Shard,
    "shard_once": lambda: Shard(reduce_every_batch=False),
}


def samples(n, width=3):
    generator = torch.Generator().manual_seed(0)
    return [(row[:width], row[width:]) for row in torch.randn(n, width + 1, generator=generator).double()]


class Experts(nn.Module):
    """Each sample goes to the expert that its first input names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.experts = nn.Linear(3, 3).double(), nn.ModuleList(nn.Linear(3, 1).double() for _ in range(5))

    def forward(self, x):
        return torch.stack([self.experts[int(row[0].nan_to_num() * 9) % 5](self.first(row)) for row in x])


@case(2, 3, **SYNCS)
def weights_that_some_ranks_or_only_fillers_use_move_as_in_one_process(sync):
    for window in (1, 2):
        data, model, plain = samples(13), Experts(), Experts()
        Engine(TrainStep(model, adamw(model), MSE)).attach(sync(), Accumulate(window)).run(
            Loader(data, 1), max_epochs=2
        )
        assert_same(
            model, plain_training(plain, adamw(plain), batched(data, window * world()), loss_fn=MSE, epochs=2), 1e-11
        )


class Between(Handler):
    @on(Events.GRADIENTS_READY, phase=Phase.CLIP)
    def look(self, engine):
        pass


class BetweenAndMarked(Handler):
    @on(Events.GRADIENTS_READY, phase=Phase.CLIP)
    @same_on_all_ranks
    def look(self, engine):
        pass


def norms_measured(*handlers):
    """Return how often this rank measures the norm in four guarded and clipped steps, which must be plain torch's."""
    data, model, plain = samples(4 * world() - 1), Experts(), Experts()
    engine = Engine(TrainStep(model, adamw(model), MSE)).attach(GuardNonFinite(), ClipGradients(0.05), *handlers)
    with mock.patch("torch._foreach_norm", wraps=torch._foreach_norm) as measure:
        engine.run(Loader(data, 1))
    assert_same(model, plain_training(plain, adamw(plain), batched(data, world()), loss_fn=MSE, clip=0.05), 1e-11)
    return measure.call_count


@case(2, 3, **SYNCS)
def the_guard_and_the_clipping_measure_the_norm_once(sync):
    assert norms_measured(sync()) == 4


@case(2, **SYNCS)
def a_listener_between_the_guard_and_the_clipping_on_one_rank_changes_nothing(sync):
    for between in (Between, BetweenAndMarked):
        handlers = [sync(), between()] if rank() == 0 else [sync()]
        assert norms_measured(*handlers) == (8 if rank() == 0 or isinstance(handlers[0], Shard) else 4)


@case(2)
def ranks_whose_listeners_become_alike_share_a_sharded_norm_from_the_next_step_on():
    class Remove(Handler):
        @on(Events.GRADIENTS_READY, phase=Phase.NORMALIZE)
        def in_the_second_step(self, engine):
            if engine.state.step == 1 and rank() == 0:
                engine.remove_event_handler(between, Events.GRADIENTS_READY)

    def between():
        pass

    def norm():
        norms.append(engine.state.window.gradient_norm(share=True))

    model, norms = Experts(), []
    engine = Engine(TrainStep(model, adamw(model), MSE)).attach(Shard(), Remove())
    for listener in (norm, between, norm) if rank() == 0 else (norm, norm):
        engine.add_event_handler(Events.GRADIENTS_READY, listener)
    engine.run(Loader(samples(8), 1))
    assert norms[::2] == norms[1::2]
    assert list(map(operator.is_, norms[::2], norms[1::2])) == [False, False, True, True]


@case(2)
def ranks_that_run_different_units_are_refused_and_both_remedies_work():
    data, plain = [(torch.full((3,), n / 8).double(), torch.ones(1).double()) for n in (0, 1)], Experts()
    with pytest.raises(RuntimeError, match=r"different units.*layers="):
        Engine(TrainStep(model := Experts(), adamw(model), MSE)).attach(Shard(nn.Linear)).run(Loader(data, 1))
    plain_training(plain, adamw(plain), batched(data, 2), loss_fn=MSE)
    for sync in (Shard(Experts), SYNCS["ddp"]()):
        Engine(TrainStep(model := nn.Sequential(Experts()), adamw(model), MSE)).attach(sync).run(Loader(data, 1))
        assert_same(model[0], plain, 1e-11)


@case(2, ddp=GradientSync, shard=Shard, own=lambda: from_the_docs("AllReduce")())
def a_filler_that_holds_nan_reaches_no_weight(sync):
    data = batched(samples(12), 2)
    data[5][0][0, 0] = math.nan
    model, plain = (nn.Sequential(Experts().first, nn.Tanh(), Experts().experts[0]) for _ in range(2))
    engine = Engine(TrainStep(model, adamw(model), MSE)).attach(sync(), GuardNonFinite(9))
    with pytest.warns(UserWarning, match="not finite"):
        assert engine.run([data[:5], data[5:]][rank()]).skipped_steps == 1
    assert_same(model, plain_training(plain, adamw(plain), data[1:5], loss_fn=MSE), 1e-11)


@case(2, 3, ddp=GradientSync, ddp_unused=SYNCS["ddp"], shard=Shard, shard_once=SYNCS["shard_once"])
def each_term_has_its_own_count(sync):
    for wrap, dtype, window in ((list, torch.float64, 1), (Stream, torch.float64, 2), (Stream, torch.float32, 3)):
        data, model, plain = task_samples(25, dtype), TwoHeads(dtype), TwoHeads(dtype)
        engine = Engine(task_step(model)).attach(sync(), Accumulate(window), Validate(Loader(data, 3)))
        engine.attach(*[MixedPrecision("fp16")] * (dtype == torch.float32))
        loss = engine.run(wrap(list(iter(Loader(data, 2)))), max_epochs=2).metrics["valid/loss"]
        plain_training(plain, adamw(plain), batched(data, 2 * window * world()), loss_fn=plain_total, epochs=2)
        tolerance, ((inputs, targets),) = 1e-11 if dtype == torch.float64 else 2e-3, batched(data, 25)
        assert_same(model, plain, tolerance)
        assert loss == pytest.approx(plain_total(plain(inputs), targets).item(), abs=tolerance)


class Masked(nn.Linear):
    """Its mask grows with the longest batch that this rank has seen."""

    def __init__(self, persistent):
        super().__init__(1, 1)
        self.register_buffer("mask", torch.ones(1, 1), persistent=persistent)

    def forward(self, x):
        if len(self.mask) < len(x):
            self.mask = torch.ones(len(x), len(x)).tril()
        return super().forward(self.mask[: len(x), : len(x)] @ x)


@case(2, ddp=GradientSync, shard=Shard)
def a_cache_stays_its_ranks_own_and_a_saved_buffer_of_another_shape_is_refused(sync):
    size = 3 + 2 * rank()

    def run(persistent, **options):
        model = Masked(persistent)
        engine = Engine(TrainStep(model, adamw(model), MSE)).attach(sync(**options))
        for _ in range(2):
            engine.run([(torch.ones(size, 1), torch.ones(size, 1))] * (2 + rank()))
        assert torch.equal(model.mask, torch.ones(size, size).tril())

    with pytest.raises(RuntimeError, match=r"buffer mask.*persistent=False.*broadcast_buffers=False"):
        run(True)
    run(False)
    run(True, broadcast_buffers=False)


@case(2, ddp=GradientSync, shard=Shard)
def a_filler_changes_no_statistic_and_breaks_no_cache(sync):
    data = batches(3, 4, 5)
    for kind, build in MODELS.items():
        if kind != "a lazy norm":
            model, plain = build(), build()
            own = data if rank() == 0 else batches(2)
            engine = Engine(TrainStep(model, adamw(model), MSE)).attach(sync(broadcast_buffers=False))
            # The filler is longer than any real batch of its rank, so a cache grows in it.
            engine.add_event_handler(Events.ITERATION_STARTED(once=2), setattr, engine.state, "batch", data[1])
            engine.run(own)
            for x, _ in own:
                plain(x)
            for each in (model, plain):
                each(data[1][0])
            torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), msg=kind)


@case(2, ddp=GradientSync, shard=Shard)
def a_rank_with_only_a_filler_gets_a_buffer_that_began_as_none(sync):
    model, data = MODELS["a statistic that begins as None"](), list(zip(*batches(3)[0], strict=True))
    Engine(TrainStep(model, adamw(model), MSE)).attach(sync()).run(Loader(data, 3))
    assert torch.equal(model.mean, batches(3)[0][0].mean(0))


@case(2, ddp=GradientSync, shard=Shard)
def a_filler_does_not_bring_back_what_a_skip_has_undone(sync):
    data, model = batches(3, 4, 5), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    data[2][0][0, 0] = math.nan
    engine = Engine(TrainStep(model, adamw(model), MSE))
    engine.attach(sync(broadcast_buffers=False), Accumulate(2), GuardNonFinite(1))
    with pytest.warns(UserWarning, match="not finite"):
        engine.run([data[:2], data[2:]][rank()])
    assert model[0].running_mean.tolist() == [0, 0]


class Recomputed(nn.Sequential):
    reentrant = True

    def forward(self, x):
        x = self[0](x)
        for _ in range(2):
            x = checkpoint(self[1], x, use_reentrant=self.reentrant).tanh()
        return x[:, :1]


@case(2)
def reentrant_checkpointing_is_explained_and_the_remedy_works():
    def run(reentrant):
        model = Recomputed(Experts().first, Experts().first)
        model.reentrant = reentrant
        Engine(TrainStep(model, adamw(model), MSE)).attach(GradientSync()).run(Loader(samples(9), 2))
        return model

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        run(True)
    plain = Recomputed(Experts().first, Experts().first)
    assert_same(run(False), plain_training(plain, adamw(plain), batched(samples(9), 4), loss_fn=MSE), 1e-11)


@case(2)
def sparse_gradients_with_a_filler():
    def build(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 3, sparse=sparse), nn.Linear(3, 1)).double()
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    data = [(torch.tensor(n % 4), target) for n, (_, target) in enumerate(samples(9))]
    expected = plain_training(*build(False), batched(data, 4), loss_fn=MSE)
    with pytest.raises(ValueError, match="sparse=False"):
        Engine(TrainStep(*build(True), MSE)).attach(Shard()).run(Loader(data, 2))
    for sparse, sync in ((True, GradientSync()), (False, Shard())):
        assert_same(Engine(TrainStep(*build(sparse), MSE)).attach(sync).run(Loader(data, 2)).model, expected, 1e-11)
