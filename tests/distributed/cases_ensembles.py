"""An ensemble over ranks equals one process."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine as StockEngine
from ignite.engine import create_supervised_trainer
from torch import nn

from camshaft import Engine, Loader, Loss, TrainStep, adopt, predict
from camshaft.distributed import launch
from camshaft.ensemble import (
    CRPS,
    MAE,
    RMSE,
    AnomalyCorrelation,
    CRPSLoss,
    RankHistogram,
    RolloutStep,
    SpreadSkill,
    gather_tensor,
)
from camshaft.handlers import Accumulate, ClipGradients, EnsembleGather, GradientSync, Seed, Shard, Validate
from tests.distributed.harness import case, rank, world
from tests.ensemble.forecasts import (
    Members,
    Noisy,
    fair_crps,
    forecasts,
    keep_ids,
    optimizer_for,
    plain_rollout,
    train_plainly,
    with_ids,
)
from tests.support import Weight, assert_same, batched


@case(2, same=(lambda z: z.sum() ** 2 / 2, 16), different=(lambda z: [z[1], 2 * z[0]][rank()], 2.5))
def the_gathers_backward_sums_over_ranks(row):
    model = Weight(1.0)
    step = TrainStep(model, torch.optim.SGD(model.parameters()), lambda z, y: Loss(row[0](gather_tensor(z)), 1))
    Engine(step).attach(GradientSync()).run([(torch.tensor([[1.0, 3.0][rank()]]), torch.zeros(1))])
    assert model.w.grad.item() == row[1]


@case(2, 3)
def a_contrastive_loss_with_unequal_sizes():
    def contrastive(pairs, _):
        return F.cross_entropy(pairs[0] @ pairs[1].T, torch.arange(pairs.shape[1]))

    pairs, model, plain = torch.randn(2, 7, 3).double(), nn.Linear(3, 3).double(), nn.Linear(3, 3).double()
    plain.load_state_dict(model.state_dict())
    step = TrainStep(model, torch.optim.SGD(model.parameters()), lambda z, y: contrastive(gather_tensor(z, dim=-2), y))
    mine = pairs.tensor_split(world(), 1)[rank()]
    Engine(step).attach(GradientSync()).run([(mine, torch.zeros(mine.shape[1]))])
    contrastive(plain(pairs), None).backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad, rtol=0, atol=1e-11)


@case(2)
def the_gather_is_one_collective_each_way():
    mine = torch.ones(1 + rank(), requires_grad=True)
    with torch.profiler.profile() as profiler:
        gather_tensor(mine, sizes=[1, 2]).sum().backward()
    assert len([event for event in profiler.events() if event.name.startswith("c10d::")]) == 2
    assert mine.grad.tolist() == [2] * (1 + rank())
    with pytest.raises(ValueError, match="differ elsewhere"):
        gather_tensor(torch.ones(1, 1 + rank()))


@case(2)
def samples_are_not_mixed_with_members():
    model = Weight(1.0)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), CRPSLoss())).attach(
        EnsembleGather(), GradientSync()
    )
    state = engine.run([(torch.tensor([[1.0], [11.0]]) + 2 * rank(), torch.tensor([0.0, 10.0]))])
    assert state.metrics["train/loss"] == 1


def own_members():
    return slice(2 * (rank() % 2), 2 * (rank() % 2) + 2)


@case(
    2,
    4,
    detached=(GradientSync, {}),
    through_time=(GradientSync, {"through_time": True}),
    sharded=(lambda: Shard(nn.Linear), {"leads": [1, 3]}),
    sharded_through_time=(lambda: Shard(nn.Linear, reduce_every_batch=False), {"through_time": True, "leads": [2, 3]}),
)
def rollouts_equal_one_process(variant):
    (sync, options), samples, model = variant, forecasts(11), Members(own_members())

    def metrics():
        return {
            "crps": CRPS(),
            "rmse": RMSE(),
            "mae": MAE(),
            "acc": AnomalyCorrelation(torch.zeros(3)),
            "ratio": SpreadSkill(),
        }

    engine = Engine(RolloutStep(model, optimizer_for(model), CRPSLoss(), **options))
    validate = Validate(Loader(samples[:5], 2), metrics={**metrics(), "ranks": RankHistogram()})
    state = engine.attach(EnsembleGather(2), sync(), Accumulate(2), ClipGradients(0.2), validate).run(
        Loader(samples, 2)
    )
    plain = train_plainly(batched(samples, 2 * world()), **options)
    assert_same(model, plain, 1e-11)
    inputs, targets = batched(samples, 5)[0]
    members, observed = plain_rollout(plain, inputs, 3)[1].detach(), targets[:, 1]
    errors = members.mean(1) - observed
    references = {
        "loss": fair_crps(members, observed),
        "crps": fair_crps(members, observed),
        "rmse": errors.square().mean().sqrt(),
        "mae": errors.abs().mean(),
        "ratio": (5 / 4 * members.var(1).mean() / errors.square().mean()).sqrt(),
        "acc": F.cosine_similarity(members.mean(1).flatten(), observed.flatten(), 0),
        "ranks": (members < observed[:, None]).sum(1).flatten().bincount(minlength=5).double() / 15,
    }
    for name, reference in references.items():
        assert state.metrics[f"valid/lead_2/{name}"] == pytest.approx(reference.numpy(), abs=1e-11), name


@case(2, 4, ours=Engine, stock=StockEngine, adopted=None)
def one_step_forecasts_equal_one_process(kind):
    samples, model = forecasts(11, leads=1), Members(own_members())
    optimizer = optimizer_for(model)
    if kind is None:
        engine = adopt(create_supervised_trainer(model, optimizer, CRPSLoss()), model, optimizer)
    else:
        engine = adopt(kind(TrainStep(model, optimizer, CRPSLoss())))
    engine.attach(EnsembleGather(2), GradientSync(), ClipGradients(0.2)).run(Loader([(x, y[0]) for x, y in samples], 3))
    assert_same(model, train_plainly(batched(samples, 3 * world() // 2)), 1e-11)


def noisy_run(members, repeat, *handlers, batch_size, ids):
    """The trained model, its validation loss, and a forecast with twice the members."""
    model, samples = Noisy(members), with_ids(forecasts(7)) if ids else forecasts(7)
    options = {"advance": keep_ids if ids else None, "leads": lambda step: step + 2, "lead_weights": [3, 2, 1]}
    step, ranks = RolloutStep(model, optimizer_for(model), CRPSLoss(), **options), 2 if world() == 4 else None
    engine = Engine(step).attach(EnsembleGather(ranks, repeat=repeat), Seed(5), *handlers)
    state = engine.attach(Validate(Loader(samples, batch_size))).run(Loader(samples, batch_size))
    model.members = members and 2 * members
    forecast = predict(
        model,
        Loader([sample[:1] for sample in samples], batch_size),
        forward=step.forecast(4),
        handlers=[EnsembleGather(ranks, repeat=repeat and 2 * repeat), Seed(5)],
    )
    return model, state.metrics["valid/loss"], forecast


@case(2, 3, 4, own=(False, GradientSync), repeated_and_sharded=(True, lambda: Shard(nn.Linear)))
def member_noise_is_the_same_on_any_layout(variant):
    """Four members: two ranks with two, three with two, one and one, and two groups that share out the samples."""
    (repeats, sync), ids = variant, world() == 4
    own = [2, 1, 1][rank()] if world() == 3 else 2
    spread = noisy_run(*((None, own) if repeats else (own, None)), sync(), batch_size=2 if ids else 4, ids=ids)
    with one_process():
        whole = noisy_run(4, None, batch_size=4, ids=ids)
    assert_same(spread[0], whole[0], 1e-11)
    assert spread[1] == pytest.approx(whole[1], abs=1e-11) and spread[2].shape == (7, 4, 8, 3)
    torch.testing.assert_close(spread[2], whole[2], rtol=0, atol=1e-11)


@contextmanager
def one_process():
    with patch.object(launch, "joined", lambda: False), patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):
        yield


@case(2)
def mistakes_are_reported_at_the_first_step():
    def run(*handlers, target=0.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 9), nn.Dropout(), nn.Linear(9, 1))
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), CRPSLoss()))
        return engine.attach(EnsembleGather(repeat=2), GradientSync(), *handlers).run(
            [(torch.ones(3, 1), torch.full((3, 1), target))]
        )

    assert run(Seed(0)).output["y_pred"].shape == (3, 4, 1)
    with pytest.raises(ValueError, match=r"same members.*Attach Seed"):
        run()
    with pytest.raises(ValueError, match=r"different targets.*Loader"):
        run(Seed(0), target=float(rank()))
