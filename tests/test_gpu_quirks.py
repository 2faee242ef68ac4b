"""Where CUDA differs from the CPU. On a CPU, each test imitates the difference."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from camshaft import Engine, Events, Every, TrainStep
from camshaft.data.batches import move
from camshaft.data.host_copies import host_copy
from camshaft.handlers import Accumulate, Checkpoint, Compile, Seed, ToDevice, Validate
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
