"""DDP and FSDP against plain torch on the CPU: `torchrun -m tests.distributed.gpu_job DEVICE BACKEND`.

They are driven in a group of one too. With "cuda:0" and "gloo", all ranks share one GPU.
"""

import sys
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from camshaft import Events, Loader
from camshaft.distributed import shards
from camshaft.distributed.collectives import average_over_ranks, gather_json
from camshaft.distributed.devices import resolve_device
from camshaft.distributed.launch import join, launch
from camshaft.distributed.layout import current_layout
from camshaft.handlers import (
    EMA,
    Accumulate,
    Checkpoint,
    ClipGradients,
    GradientSync,
    MixedPrecision,
    Seed,
    Shard,
    ToDevice,
    Validate,
)
from camshaft.handlers.ranks.replicas import Replicas
from tests.support import assert_same, batched, plain_tokens, token_engine, token_samples

SYNCS = {
    "ddp": partial(GradientSync, check=True),
    "shard": partial(Shard, nn.Linear),
    "offload": partial(Shard, nn.Linear, cpu_offload=True, reduce_every_batch=False),
}


def own_parts(model, like):
    """What this rank holds, or would hold, of each weight. gloo cannot put a GPU's shards together."""
    parts = {}
    for (name, weight), other in zip(model.named_parameters(), like.parameters(), strict=True):
        if isinstance(other, DTensor) and not isinstance(weight, DTensor):
            weight = weight[tuple(slice(*span) for span in shards.local_box(other))]
        parts[name] = shards.local_part(weight).detach().cpu()
    return parts


def trained(name, device, folder, stops, more=tuple, **options):
    """Stops at each of these steps and resumes, and checks that the passes went through DDP or FSDP on the device."""
    samples, forward = token_samples(101, options.get("dtype", torch.float64)), DistributedDataParallel.forward
    for stop in (*stops, 999):
        handlers = ToDevice(device), SYNCS[name](), Accumulate(2), ClipGradients(0.3), EMA(0.5), Checkpoint(folder)
        engine, model = token_engine(*handlers, *more(), Validate(Loader(samples[:7], 2)), **options)
        engine.add_event_handler(Events.STEP_STARTED(once=stop), lambda engine: engine.request_stop())
        seen = set()
        model[0].register_forward_hook(lambda layer, *_, seen=seen: seen.add((type(layer.weight), layer.weight.device)))
        with mock.patch.object(DistributedDataParallel, "forward", autospec=True, side_effect=forward) as ddp:
            state = engine.run(Loader(samples, 2))
        assert seen == {(nn.Parameter, engine.state.device)} and engine.state.device.type == device.type
        assert ddp.called == (name == "ddp") and isinstance(model[0].weight, DTensor) == (name != "ddp")
    assert state.resumed == bool(stops)
    return model


def check_updates(name, device):
    model = trained(name, device, f"{name}_exact", [1])
    plain = plain_tokens(batched(token_samples(101), 4 * launch().world_size), clip=0.3)
    assert_same(own_parts(model, model), own_parts(plain, model), 1e-11)


def check_resume_in_bf16(name, device):
    run = partial(trained, name, device, more=lambda: (MixedPrecision("bf16"), Seed(0)))
    options = {"dtype": torch.float32, "dropout": 0.2, "optimizer": torch.optim.AdamW}
    resumed, straight = run(f"{name}_resumed", [2], **options), run(f"{name}_straight", [], **options)
    assert_same(own_parts(resumed, resumed), own_parts(straight, straight))
    if name == "shard":  # a random operation on a sharded weight must not give all ranks one generator
        torch.rand_like(straight[0].weight)
        draws = gather_json(current_layout(), torch.rand((), device=device).item())
        assert len(set(draws)) == launch().world_size


def check_backend(device, backend):
    place = launch()
    ranks = torch.tensor([float(place.rank)], device=device)
    average_over_ranks([ranks], None)
    assert backend in dist.get_backend() and abs(ranks.item() - (place.world_size - 1) / 2) < 1e-5


def main(device, backend):
    device = resolve_device(device)
    if backend == "gloo":
        dist.init_process_group("cpu:gloo,cuda:gloo")  # with "gloo" alone, a mesh of GPUs may take NCCL
    join(device, timedelta(seconds=100))
    with mock.patch.object(Replicas, "_fewest_ranks", 1):
        for name in SYNCS:
            check_updates(name, device)
            check_resume_in_bf16(name, device)
            print(f"passed: {name}", flush=True)
    check_backend(device, backend)
    dist.barrier()  # so that no rank leaves while another is still being answered


if __name__ == "__main__":
    main(*sys.argv[1:])
