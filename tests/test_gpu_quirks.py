"""Where CUDA differs from the CPU. On a CPU, each test imitates the difference."""

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from camshaft import Engine, Events, Every, Phase, TrainStep, on
from camshaft.data.batches import move
from camshaft.data.host_copies import host_copy
from camshaft.distributed import devices
from camshaft.handlers import Accumulate, Checkpoint, Compile, Recompute, Seed, ToDevice, Validate
from camshaft.handlers.ranks.rebind import optimizers_following
from tests.devices import on_each_device
from tests.support import assert_same, batched, record, stop_at, token_loss, token_model, token_samples

SAMPLES = token_samples(16, torch.float32)


@on_each_device
def test_an_expanded_tensor_can_be_moved(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: t.new_empty_strided(t.shape, t.stride()).copy_(t))
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_: tensor.clone())
    positions = torch.arange(5).expand(3, 5)
    with pytest.raises(RuntimeError, match="single memory location"):
        positions.pin_memory()
    moved = move({"positions": positions}, torch.device("cuda"))["positions"]
    assert moved.tolist() == positions.tolist()
    assert host_copy(moved) is not moved and torch.equal(host_copy(moved), positions)


class CopiesAhead(ToDevice):
    """It takes the path for CUDA on a CPU too, where a cast makes the copies."""

    def on_attach(self, attachment):
        super().on_attach(attachment)
        attachment.need_data(read_ahead=True)

    @on(Events.STARTED, phase=Phase.FINISH)
    def pretend(self, engine):
        self._side_stream = self._side_stream or "a stream"


def imitate_streams(monkeypatch):
    def record_stream(tensor, stream):
        assert tensor.layout == torch.strided, "torch has record_stream only for dense tensors"

    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)


@on_each_device
@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch["x"].mul_(2),
        lambda batch: batch.update(x=batch["x"] * 2),
        lambda batch: batch.update(x=batch.pop("y")),
    ],
)
def test_a_batch_that_was_copied_ahead_can_still_be_changed(device, change, monkeypatch):
    if device == "cpu":
        imitate_streams(monkeypatch)
    seen = []
    engine = Engine(lambda engine, batch: seen.append((batch["x"].item(), batch["x"].dtype, batch["x"].device.type)))
    engine.add_event_handler(Events.GET_BATCH_COMPLETED, lambda: change(engine.state.batch))
    batches = [{"x": torch.ones(1), "y": torch.full((1,), 2.0)} for _ in range(3)]
    engine.attach(CopiesAhead(device, torch.float64)).run(batches)
    assert seen == [(2, torch.float64, device)] * 3


@on_each_device
def test_a_batch_may_hold_a_sparse_tensor(device, monkeypatch):
    if device == "cpu":
        imitate_streams(monkeypatch)
    engine = Engine(lambda engine, batch: (batch[0] @ batch[1]).sum().item())
    batches = [(torch.eye(2).to_sparse(), torch.ones(2, 1))] * 3
    assert engine.attach(CopiesAhead(device, torch.float64)).run(batches).output == 2


def test_an_optimizers_state_follows_a_weight_that_sharding_moves_but_does_not_cut():
    model = nn.LayerNorm(4)
    optimizer = torch.optim.Adagrad(model.parameters())  # it has state before its first step
    with optimizers_following(SimpleNamespace(model=model, optimizers=[optimizer])):
        model.weight = nn.Parameter(model.weight.to("meta"))
    assert optimizer.state[model.weight]["sum"].is_meta and optimizer.state[model.bias]["sum"].is_cpu


@dataclass
class Graph:
    nodes: torch.Tensor


class OnGraphs(nn.Linear):
    def forward(self, graph):
        return nn.functional.dropout(super().forward(graph.nodes)).square()


@on_each_device
def test_recompute_rewinds_the_devices_generator_though_no_argument_is_a_tensor(device):
    def trained(*handlers):
        torch.manual_seed(0)
        model = OnGraphs(4, 5)
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss))
        engine.attach(ToDevice(device), *handlers).run([(Graph(x), y) for x, y in batched(SAMPLES, 8)])
        return model

    assert_same(model := trained(Recompute(OnGraphs)), trained(), 1e-6)
    with mock.patch("camshaft.handlers.recompute.checkpoint") as checkpoint:
        model.to("meta")(Graph(torch.ones(4, device="meta")))
    assert any(getattr(each, "is_meta", False) for each in checkpoint.call_args.args)  # where torch looks for devices


def overwriting_graphs():
    """A back end whose forward pass spoils what the earlier passes have made, as a replayed CUDA graph does."""
    made = []

    def compiler(spoils):
        def compile_graph(graph, inputs):
            def run(*inputs):
                while spoils and made:
                    made.pop().fill(float("nan"))
                outputs = [each.clone() if isinstance(each, torch.Tensor) else each for each in graph(*inputs)]
                made.extend(each.detach().numpy() for each in outputs if isinstance(each, torch.Tensor))
                return outputs

            return make_boxed_func(run)

        return compile_graph

    backend = aot_autograd(fw_compiler=compiler(spoils=True), bw_compiler=compiler(spoils=False))
    return lambda graph, inputs, mode: backend(graph, inputs)


class ReturnsItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = token_model(torch.float32)

    def forward(self, x, labels):
        return (self.layers(x)[..., 0] - labels.clamp(min=0)).square().mean()


@on_each_device
def test_cuda_graphs_overwrite_neither_gradients_nor_losses(device):
    def trained(*handlers):
        model = ReturnsItsLoss()
        step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), counts=lambda batch: len(batch[0]))
        engine = Engine(step).attach(ToDevice(device), Accumulate(2), *handlers)
        losses = record(engine, Events.ITERATION_COMPLETED, lambda state: state.output["loss"])
        engine.run(batched(SAMPLES, 2), max_epochs=2)  # the first calls only warm up and record
        return {**model.state_dict(), "losses": torch.stack(losses)}

    backend = overwriting_graphs() if device == "cpu" else "inductor"
    assert_same(trained(Compile(mode="reduce-overhead", backend=backend)), trained(), 1e-4)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def imitate_cudnns_dropout(monkeypatch):
    """It has a generator of its own, which takes a seed from torch's after each time that torch's is set."""
    forward, set_state, hidden = nn.LSTM.forward, torch.set_rng_state, []

    def dropping(lstm, x):
        if not lstm.training:
            return forward(lstm, x)
        if not hidden:
            hidden.append(torch.Generator().manual_seed(int(torch.randint(2**62, ()))))
        output, last = forward(lstm, x)
        return output * torch.rand(output.shape, generator=hidden[0]).round(), last

    monkeypatch.setattr(nn.LSTM, "forward", dropping)
    monkeypatch.setattr(torch, "set_rng_state", lambda state: hidden.clear() or set_state(state))


@on_each_device
def test_a_resume_or_a_validation_leaves_an_rnns_dropout_as_it_was(device, monkeypatch):
    def trained(*handlers, stop=99):
        torch.manual_seed(0)
        model = Recurrent()
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss))
        stop_at(engine.attach(ToDevice(device), Seed(0), *handlers), stop)
        engine.run(batched(SAMPLES, 2))
        return model

    if device == "cpu":
        imitate_cudnns_dropout(monkeypatch)
    straight = trained()
    trained(Checkpoint("run"), stop=3)
    assert_same(trained(Checkpoint("run")), straight, 1e-6)
    assert_same(trained(Validate(batched(SAMPLES, 8), Every(steps=2))), straight, 1e-6)


def test_a_task_that_slurm_has_bound_to_one_gpu_takes_it_also_on_unevenly_filled_nodes(monkeypatch):
    for name, value in {"PROCID": 1, "LOCALID": 1, "STEP_NUM_TASKS": 3, "STEP_NUM_NODES": 2, "STEP_ID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(devices, "available_devices", lambda: ["auto", "cpu", "cuda"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert devices.resolve_device("cuda") == torch.device("cuda", 0)
