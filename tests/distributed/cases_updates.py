"""Many ranks take the update of one process."""

import math
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine as StockEngine
from ignite.engine import create_supervised_trainer
from ignite.metrics import Accuracy
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DataLoader, DistributedSampler

from camshaft import AutoTrainer, DeviceConfig, Engine, Events, Every, Loader, TrainerStrategy, TrainStep, adopt
from camshaft.handlers import (
    EMA,
    Accumulate,
    ClipGradients,
    Compile,
    EventBus,
    GradientSync,
    GuardNonFinite,
    MixedPrecision,
    Schedule,
    Shard,
    TensorParallel,
    Validate,
    ValidationSet,
)
from tests.distributed.harness import case, rank, world
from tests.handlers.test_measuring import counting_backend
from tests.support import (
    Recorder,
    Stream,
    Weight,
    assert_same,
    batched,
    gradients,
    mean_loss,
    plain_tokens,
    plain_training,
    record,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weight_engine,
)

SAMPLES = token_samples(25)  # so the last round leaves a rank with nothing


def split_layers():
    return TensorParallel({"0": ColwiseParallel(), "3": RowwiseParallel()}, 2)


FLAT = {
    "ddp": lambda: [GradientSync(check=True, bucket_cap_mb=1e-4)],
    "shard": lambda: [Shard(nn.Linear, prefetch=1)],
    "shard_once_a_window": lambda: [Shard(min_params=31, reduce_every_batch=False, reshard_after_forward=False)],
    "offload": lambda: [Shard(nn.Linear, cpu_offload=True)],
}
GRIDS = {
    "hybrid": lambda: [Shard(nn.Linear, hybrid=2)],
    "tensor_ddp": lambda: [split_layers(), GradientSync()],
    "tensor_shard": lambda: [split_layers(), Shard(nn.Linear)],
}


def data_ranks(handlers):
    return world() // (2 if isinstance(handlers[0], TensorParallel) else 1)


@case(2, 3, **FLAT)
@case(2, tensor=lambda: [split_layers()])
@case(4, **GRIDS)
def equals_one_process(strategy):
    handlers, sink = strategy(), Recorder()
    engine, model = token_engine(*handlers, seed=rank(), optimizer=torch.optim.AdamW, lr=0.05)
    engine.attach(
        Accumulate(2),
        ClipGradients(0.3),
        GuardNonFinite(),
        EMA(0.5, warmup=False),
        Schedule(torch.optim.lr_scheduler.ExponentialLR(engine.state.optimizers[0], 0.9)),
        Validate({"sized": Loader(SAMPLES[:7], 2), "stream": Stream(Loader(SAMPLES[:7], 1))}, Every(steps=2)),
        EventBus(sink, when=Every(steps=1)),
    )
    state = engine.run(Loader(SAMPLES, 2), max_epochs=2)

    plain, losses, norms = token_model(), [], []
    average = torch.optim.swa_utils.AveragedModel(plain, avg_fn=lambda old, new, _: (old + new) / 2)
    average.update_parameters(plain)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.05)
    for inputs, targets in batched(SAMPLES, 4 * data_ranks(handlers)) * 2:
        optimizer.zero_grad()
        (loss := token_loss(plain(inputs), targets)).backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.3).item())
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        average.update_parameters(plain)
    assert max(norms) > 0.3
    assert_same(model, plain, 1e-11)
    assert isinstance(model[0].weight, DTensor) != isinstance(handlers[0], GradientSync)
    inputs, targets = batched(SAMPLES, 7)[0]
    for name in ("sized", "stream"):
        assert state.metrics[f"valid/{name}/loss"] == pytest.approx(
            token_loss(average(inputs), targets).item(), abs=1e-11
        )
    assert list(sink.series("train/loss").values()) == pytest.approx([] if rank() else losses, abs=1e-11)
    assert list(sink.series("train/grad_norm").values()) == pytest.approx([] if rank() else norms, abs=1e-11)
    assert [message.values["effective_batch"] for message in sink.of("params")] == (
        [] if rank() else [4 * data_ranks(handlers)]
    )


@case(2, ddp=FLAT["ddp"], shard=FLAT["shard"])
@case(4, **GRIDS)
def an_overflow_on_one_rank_is_skipped_on_all(strategy):
    handlers, precision = strategy(), MixedPrecision("fp16")
    samples = token_samples(6 * data_ranks(handlers), torch.float32)
    samples[2 * data_ranks(handlers)][0][0, 0] = math.nan
    engine, model = token_engine(*handlers, precision, GuardNonFinite(), dtype=torch.float32)
    state = engine.run(Loader(samples, 2))
    assert (state.step, state.skipped_steps, precision.scale) == (2, 1, 64)
    plain = token_model(torch.float32)
    plain_training(plain, torch.optim.SGD(plain.parameters(), lr=0.1), batched(samples, 2 * data_ranks(handlers))[::2])
    assert_same(model, plain, 1e-3)


@case(4, fused={"fused": True}, foreach={"foreach": True})
def fast_optimizers_take_split_and_whole_weights(options):
    for sync in (GradientSync(), Shard()):
        model, plain = (nn.Sequential(*token_model(), nn.LayerNorm(5).double()) for _ in range(2))
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        Engine(TrainStep(model, optimizer, token_loss)).attach(split_layers(), sync).run(Loader(SAMPLES, 2))
        assert_same(model, plain_training(plain, torch.optim.AdamW(plain.parameters()), batched(SAMPLES, 4)), 1e-11)


@case(2)
def ranks_are_weighted_by_their_counts():
    engine, model = weight_engine(GradientSync())
    engine.run([[gradients(4), gradients(0, 0, 0)][rank()]])
    assert model.w.item() == pytest.approx(-1)


@case(2)
def clipping_comes_after_the_sync():
    engine, model = weight_engine(ClipGradients(1.0), GradientSync())
    engine.run([gradients([10, -2][rank()])])
    assert model.w.item() == pytest.approx(-1)


@case(2, 3)
def padding_is_left_out_of_validation():
    engine, model = weight_engine(GradientSync())
    model.w.data.fill_(1)
    values = [(torch.tensor(float(n)), torch.tensor(float(n < 4))) for n in range(1, 8)]
    accuracy = Accuracy(lambda output: (torch.ones_like(output["y"]), output["y"]))
    for data in (Loader(values, 2), DataLoader(values, 2, sampler=DistributedSampler(values, world(), rank()))):
        assert Validate(data, metrics={"a": accuracy}).run(engine) == pytest.approx({"valid/loss": 4, "valid/a": 3 / 7})


@case(2)
def a_distributed_sampler_gets_its_epoch():
    values = [(torch.tensor(float(n)), torch.tensor(0.0)) for n in range(20)]
    engine, _ = weight_engine(GradientSync())
    seen = record(engine, Events.ITERATION_STARTED, lambda state: state.batch[0].tolist())
    engine.run(DataLoader(values, 10, sampler=DistributedSampler(values, 2, rank())), max_epochs=2)
    assert seen == [
        torch.randperm(20, generator=torch.Generator().manual_seed(e))[rank() :: 2].tolist() for e in (0, 1)
    ]


@case(2, sized=list, stream=Stream)
def uneven_data(wrap):
    data = wrap([gradients(value) for value in [(1, 2, 3, 4, 5), (11, 12, 13)][rank()]])
    for handlers, steps, moved in (([], 5, 6 + 7 + 8 + 4 + 5), ([Accumulate(2)], 3, 6.5 + 20 / 3 + 5)):
        engine, model = weight_engine(GradientSync(), *handlers)
        assert engine.run(data, max_epochs=2).step == 2 * steps
        assert model.w.item() == pytest.approx(-2 * moved)
    engine, model = weight_engine(GradientSync("stop"))
    with pytest.warns(UserWarning, match="drops") if rank() == 0 else torch.enable_grad():
        assert engine.run(data).step == 3
    assert model.w.item() == pytest.approx(-21)


@case(2)
def a_filler_changes_no_buffer_and_a_rank_with_no_batch_borrows_one():
    model = nn.BatchNorm1d(1)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), mean_loss))
    engine.attach(GradientSync(broadcast_buffers=False)).run(Loader([(torch.randn(1), 0.0)] * 2, 2))
    assert (engine.state.step, model.num_batches_tracked) == (1, 1 - rank())


@case(2, ddp=GradientSync, shard=Shard)
def buffers_follow_the_first_rank(sync):
    model = nn.BatchNorm1d(1, momentum=1)
    Engine(TrainStep(model, torch.optim.SGD(model.parameters()), mean_loss)).attach(sync()).run(
        [(torch.tensor([[1.0], [3]]) + 10 * rank(), torch.zeros(2))]
    )
    assert model.running_mean.item() == 2


@case(2, ddp=lambda: [GradientSync()], shard=FLAT["shard"])
@case(
    4, hybrid_tensor=lambda: [TensorParallel({"2.0": ColwiseParallel(), "2.3": RowwiseParallel()}, 2), Shard(hybrid=1)]
)
def a_loss_with_parameters_and_tied_weights(strategy):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.tensor(1.0).double())

        def forward(self, logits, targets):
            return token_loss(logits / self.temperature, targets)

    def build():
        torch.manual_seed(0)
        model, loss_fn = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), token_model()).double(), Tempered()
        model[1].weight = model[0].weight
        return model, torch.optim.SGD([*model.parameters(), *loss_fn.parameters()], lr=0.1), loss_fn

    ours, (plain, optimizer, loss_fn) = build(), build()
    Engine(TrainStep(*ours)).attach(*strategy()).run(Loader(SAMPLES, 2))
    assert_same(ours[0], plain_training(plain, optimizer, batched(SAMPLES, 4), loss_fn=loss_fn), 1e-11)
    assert_same(ours[2], loss_fn, 1e-11)


@case(2)
def unused_and_unfrozen_parameters():
    def run(**options):
        model = nn.ModuleList([Weight(), Weight(), Weight()])
        model[2].requires_grad_(False)
        forward = lambda model, batch: (model[rank()](batch[0]) + model[2](batch[0]), batch[1])  # noqa: E731
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), mean_loss, forward=forward))
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: model.requires_grad_())
        engine.attach(GradientSync(**options)).run([gradients([2, 4][rank()])], max_epochs=2)
        return [part.w.item() for part in model]

    assert run(find_unused_parameters=True) == [-2, -4, -3]
    with pytest.raises(RuntimeError, match="find_unused_parameters=True"):
        run()


class OutOfOrder(nn.Module):
    """Its layers are defined in another order than they run in, and one runs only in validation."""

    def __init__(self):
        super().__init__()
        layers = token_model()
        self.head, self.body, self.calibration = layers[3], layers[0], token_model(seed=1)[3]

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.head(hidden) + (0 if self.training else self.calibration(hidden))


def decaying(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)


@case(2, on_demand=0, prefetched=1)
def what_a_validation_gathers_does_not_reach_the_next_update(prefetch):
    model, plain = OutOfOrder(), OutOfOrder()
    handlers = Shard(nn.Linear, prefetch=prefetch), EMA(0.9), Validate(Loader(SAMPLES, 8), Every(steps=1))
    Engine(TrainStep(model, decaying(model), token_loss)).attach(*handlers).run(Loader(SAMPLES[:12], 2))
    assert_same(model, plain_training(plain, decaying(plain), batched(SAMPLES[:12], 4)), 1e-11)


@case(2, ddp=GradientSync, whole=Shard, once_a_window=lambda: Shard(nn.Linear, reduce_every_batch=False))
def a_run_that_failed_within_a_pass_leaves_nothing_to_the_next(sync):
    def fail_at_the_second_batch(*_):
        if engine.state.iteration == 2:
            raise KeyboardInterrupt

    def in_the_backward_pass(layer, inputs, output):
        output.register_hook(fail_at_the_second_batch)

    for hook in (fail_at_the_second_batch, in_the_backward_pass):
        engine, model = token_engine(handler := sync(), Accumulate(2))
        with model[1].register_forward_hook(hook), pytest.raises(KeyboardInterrupt):
            engine.run(Loader(SAMPLES, 2))
        if isinstance(handler, Shard) and not hasattr(model, "reset_iter_state"):
            with pytest.raises(RuntimeError, match="Build the model and the engine again"):
                engine.run(Loader(SAMPLES, 2))
            continue
        engine.run(Loader(SAMPLES, 2))
        assert_same(model, plain_tokens(batched(SAMPLES, 8)), 1e-11)


@case(2, ddp=lambda: [GradientSync()], shard=FLAT["shard"])
def compiled(strategy):
    graphs, backend = counting_backend()
    engine, model = token_engine(*strategy(), Compile(backend=backend))
    engine.run(Loader(SAMPLES[:8], 2))
    assert graphs
    assert_same(model, plain_tokens(batched(SAMPLES[:8], 4)), 1e-11)


@case(2, ddp=FLAT["ddp"], shard=FLAT["shard"], tensor=lambda: [split_layers()])
def on_a_stock_engine(strategy):
    handlers = strategy()
    engine, model = token_engine(*handlers, Accumulate(2), kind=StockEngine)
    engine.run(Stream(Loader(SAMPLES, 2)), max_epochs=2)
    assert_same(model, plain_tokens(batched(SAMPLES, 4 * data_ranks(handlers)), epochs=2), 1e-11)


@case(2)
def on_an_adopted_trainer():
    model = token_model(seed=rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = adopt(create_supervised_trainer(model, optimizer, token_loss), model, optimizer)
    trainer.attach(GradientSync(), ClipGradients(0.3)).run(Loader(SAMPLES, 2), max_epochs=2)
    assert_same(model, plain_tokens(batched(SAMPLES, 4), epochs=2, clip=0.3), 1e-11)


@case(2)
def a_grad_scaler_that_skips_on_one_rank_is_refused():
    model, scaler = Weight(), torch.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())

    def step(engine, batch):
        scaler.scale(model(batch[0]).mean()).backward()
        scaler.step(optimizer)

    with pytest.raises(RuntimeError, match=r"out of step.*MixedPrecision"):
        adopt(StockEngine(step), model, optimizer).attach(GradientSync()).run([gradients([1, math.inf][rank()])])


@case(2)
def a_model_that_the_user_wrapped():
    model = token_model()
    wrapped = nn.parallel.DistributedDataParallel(model)
    Engine(TrainStep(wrapped, torch.optim.SGD(model.parameters(), lr=0.1), token_loss)).run(Loader(SAMPLES, 2))
    assert_same(model, plain_tokens(batched(SAMPLES, 4)), 1e-11)


@case(2, ddp={}, shard={"preset": "memory_efficient"})
@case(4, hybrid={"force_strategy": TrainerStrategy.MULTI_GPU_FSDP_HYBRID})
def auto_trainer(options):
    model = token_model()
    trainer = AutoTrainer(
        model, torch.optim.AdamW, Loader(SAMPLES, 2), "cpu", use_warmup_cosine=False, verbose=False, **options
    )
    trainer.train()
    assert isinstance(model[0].weight, DTensor) == bool(options) and dist.get_backend() == "gloo"
    plain = token_model()
    plain_training(plain, torch.optim.AdamW(plain.parameters(), 3e-4, weight_decay=0), batched(SAMPLES, 2 * world()))
    assert_same(model, plain, 1e-11)


@case(2)
def auto_trainer_refuses_ranks_whose_plans_differ():
    def train(**options):
        tokens = torch.zeros(2, [4, 4000][rank()], dtype=torch.long)
        model, device = nn.Embedding(9, 9), DeviceConfig(cuda_available=False, gpu_memory_gb=1e-4)
        with pytest.warns(UserWarning, match="may not fit") if rank() else nullcontext():
            trainer = AutoTrainer(model, torch.optim.AdamW, [(tokens, tokens)], device, verbose=False, **options)
        return trainer.train()

    with pytest.raises(RuntimeError, match=r"DDP with full precision on rank 0, but MULTI_GPU_FSDP_FULL.*on rank 1"):
        train()
    assert train(force_strategy="multi_gpu_ddp").step == 1


@case(2)
def a_loader_has_one_length_and_wraps_around_on_all_ranks_together():
    loader = Loader(SAMPLES[:5], 2)
    engine, model = token_engine(GradientSync())
    assert len(loader) == 2
    engine.run(loader, max_epochs=2, epoch_length=3)
    assert_same(model, plain_tokens(batched(SAMPLES[:5], 4), epochs=3), 1e-11)
    with pytest.warns(UserWarning, match="taken for 2 data ranks"):
        token_engine(split_layers())[0].run(loader)
    assert len(loader) == 3


@case(2)
def validation_goes_in_step_for_a_loss_that_talks_and_needs_no_batch_on_every_rank():
    def talking(prediction, target):
        dist.barrier()
        return prediction.mean() + 1

    engine, _ = weight_engine(GradientSync())
    assert Validate(ValidationSet([gradients(1)] * (1 + rank()), talking)).run(engine) == {"valid/loss": 1}
    assert Validate([gradients(1)] * rank()).run(engine) == {"valid/loss": 0}


@case(
    2,
    coo=torch.Tensor.to_sparse,
    csr=torch.Tensor.to_sparse_csr,
    csc=torch.Tensor.to_sparse_csc,
    expanded=lambda matrix: matrix[0].expand(3, 3),
)
def a_buffer_that_is_not_dense_follows_the_first_rank(convert):
    model = nn.Linear(1, 1)
    with warnings.catch_warnings(action="ignore"):  # torch calls these layouts a beta
        model.register_buffer("edges", convert(torch.eye(3).roll(rank(), 1) * (1 + rank())))
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), mean_loss)).attach(GradientSync())
    engine.run(Loader([(x, 0.0) for x in torch.arange(3.0)[:, None]], 1))  # the second rank's last batch is a filler
    assert torch.equal(model.edges.to_dense(), convert(torch.eye(3)).to_dense())


@case(2)
def a_sharded_model_that_was_just_called_still_takes_the_average_and_gives_it_back():
    def outputs(sync):
        torch.manual_seed(0)
        model, ema, rows, seen = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), EMA(0.9), torch.randn(8, 2), []
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss())).attach(sync, ema)

        @engine.on(Events.EPOCH_COMPLETED)
        @torch.no_grad()
        def look():
            for weights in (nullcontext(), ema.applied(), nullcontext()):
                with weights:
                    seen.append(model(rows))

        engine.run(Loader([(row, -row) for row in rows], 2))
        return seen

    torch.testing.assert_close(outputs(Shard()), outputs(GradientSync()))
