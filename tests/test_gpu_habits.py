"""What keeps a GPU busy: shown on the CPU by counting reads, and on CUDA where there is one."""

import itertools

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from camshaft import Engine, Events, Every, Loss, TrainStep
from camshaft.handlers import (
    EMA,
    Accumulate,
    Checkpoint,
    ClipGradients,
    EventBus,
    MixedPrecision,
    Seed,
    Throughput,
    ToDevice,
    Validate,
    WarmupCosine,
)
from camshaft.storage.snapshot import Snapshot
from tests.devices import on_each_device
from tests.support import (
    Augmented,
    assert_same,
    batched,
    plain_tokens,
    stop_at,
    token_engine,
    token_loss,
    token_model,
    token_samples,
)

SAMPLES = token_samples(40, torch.float32)


def counted_on_the_device(logits, targets):
    return Loss(token_loss(logits, targets), count=(targets != -100).sum())


def quiet_engine(loss_fn, device, forward=None):
    """It reports only at its last step."""
    model = token_model(torch.float32)
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), loss_fn, forward=forward))
    handlers = [Accumulate(2), ClipGradients(1.0), WarmupCosine(), EMA(), Throughput(), EventBus(when=Every(steps=99))]
    return engine.attach(device, MixedPrecision("bf16"), *handlers)


class PretendDevice(TorchFunctionMode):
    """Marks the results of `.to`, and all that is computed from them, and counts reads of their values."""

    READS = frozenset({"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "nonzero"})

    def __init__(self):
        super().__init__()
        self.reads, self.storages = 0, {}

    def is_marked(self, value):
        return isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() in self.storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        marked = any(map(self.is_marked, torch.utils._pytree.tree_leaves((args, kwargs))))
        name = getattr(function, "__name__", "")
        if marked and name == "__get__" and function.__self__ is torch._C.TensorBase.is_cpu:
            return False
        self.reads += marked and name in self.READS
        result = function(*args, **(kwargs or {}))
        arrives = name == "to" and len(args) > 1 and isinstance(args[1], torch.device) and not marked
        result = result.clone() if arrives else result
        if marked or arrives or (name == "__get__" and function.__self__ is torch._C.TensorBase.grad):
            for tensor in torch.utils._pytree.tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    self.storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return result


def sliced(model, batch):
    return model(batch[0])[:, 1:], batch[1][:, 1:]


@pytest.mark.parametrize(
    ("loss_fn", "forward", "reads"), [(token_loss, None, 0), (token_loss, sliced, 0), (counted_on_the_device, None, 1)]
)
def test_reads_of_device_values_a_window(loss_fn, forward, reads):
    engine, device, seen = quiet_engine(loss_fn, ToDevice("cpu"), forward), PretendDevice(), []
    engine.add_event_handler(Events.STEP_STARTED, lambda: seen.append((device.reads, engine.state.window.count)))
    batches = batched(SAMPLES, 4)
    with device:
        engine.run(batches)
    assert [after[0] - before[0] for before, after in itertools.pairwise(seen[1:])] == [reads] * 3
    assert seen[1][1] == sum((y[:, bool(forward) :] != -100).sum() for _, y in batches[:2])
    assert device.reads > seen[-1][0]  # the report at the end does read


class OwnLoss(torch.nn.Sequential):
    """It shifts its labels as Hugging Face's models do."""

    def forward(self, x, labels):
        shifted = torch.nn.functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
        return token_loss(super().forward(x), shifted)


def test_counting_a_models_own_shifted_labels_reads_no_device_value():
    model, device, seen = OwnLoss(*token_model(torch.float32)), PretendDevice(), []
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()))).attach(ToDevice("cpu"), Accumulate(2))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: seen.append((device.reads, engine.state.window.count)))
    with device:
        engine.run(batched(SAMPLES, 4))
    assert len({reads for reads, _ in seen}) == 1  # only the first window, which finds out that it must watch
    assert [count for _, count in seen] == [(y[:, 1:] != -100).sum() for _, y in batched(SAMPLES, 8)]


@on_each_device
def test_nothing_waits_for_the_device_between_reports(device):
    on_a_wait = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    engine = quiet_engine(token_loss, ToDevice(device))
    engine.add_event_handler(Events.STEP_STARTED(once=2), lambda: on_a_wait("error"))
    engine.add_event_handler(Events.STEP_STARTED(once=5), lambda: on_a_wait("default"))
    try:
        assert engine.run(batched(SAMPLES, 4)).step == 5
    finally:
        on_a_wait("default")


@on_each_device
def test_batches_are_pinned_and_copied_ahead_on_a_side_stream(device, monkeypatch):
    copies, to, on_gpu = [], torch.Tensor.to, device == "cuda"

    def noting(tensor, *args, **kwargs):
        result = to(tensor, *args, **kwargs)
        if tensor.is_cpu and result.device.type == device and tensor.shape == (2, 6, 4):
            copies.append((tensor.is_pinned(), on_gpu and torch.cuda.current_stream() != torch.cuda.default_stream()))
        return result

    monkeypatch.setattr(torch.Tensor, "to", noting)
    samples = token_samples(8)
    engine, model = token_engine(ToDevice(device), Accumulate(2))
    engine.run(batched(samples, 2))
    assert copies == [(on_gpu, False)] + [(on_gpu, on_gpu)] * 3
    assert_same(model.cpu(), plain_tokens(batched(samples, 4)), 1e-12)


@on_each_device
def test_snapshots_use_pinned_buffers(device):
    snapshot, tensor = Snapshot(0, {}), torch.rand(1000, device=device)
    snapshot.add("model", {"w": tensor})
    snapshot.finish()
    kept = snapshot.tensors["model"]["w"]
    assert kept.is_pinned() == (device == "cuda") and torch.equal(kept, tensor.cpu())


@on_each_device
def test_a_resume_is_exact_while_reading_ahead(device):
    class ReadsAhead(ToDevice):
        def on_attach(self, attachment):
            super().on_attach(attachment)
            attachment.need_data(read_ahead=True)

    def run(folder, stop):
        handlers = (
            ReadsAhead(device),
            Seed(0),
            MixedPrecision("fp16"),
            Checkpoint(folder),
            Validate(batched(SAMPLES, 9)),
        )
        engine, model = token_engine(
            *handlers, Throughput(), dtype=torch.float32, dropout=0.2, optimizer=torch.optim.AdamW
        )
        stop_at(engine, stop)
        state = engine.run(DataLoader(Augmented(SAMPLES), 10, shuffle=True), max_epochs=2)
        assert ("throughput/peak_memory_bytes" in state.metrics) == (device == "cuda")
        return model

    for stop in (2, 4, 7):
        run("stopped", stop)
    assert_same(run("stopped", 99), run("straight", 99))
