"""Splitting single layers over ranks."""

import fnmatch
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import (
    Attachment,
    Claim,
    check_integer,
    derive_seed,
    fingerprint,
    gather_json,
    run_of,
    same_on_all_ranks,
    seed_all,
    suggest,
)

from .rebind import optimizers_following
from .replicas import keep_generators_apart, start_equal


class TensorParallel(Handler):
    """Split single layers over groups of ranks, by a plan for torch's `parallelize_module`.

    The ranks of a group compute one model together. They need the same batches, which a `Loader` gives them, and they
    draw the same dropout masks. With more ranks than `size`, attach `GradientSync` or `Shard` as well, to sync the
    groups. In one process the handler does nothing.

    Args:
        plan: The style of each layer to split, by the layer's name in the model. A `*` stands for one part of a name,
            as in "blocks.*.up". Leave tied weights out of the plan.
        size: The number of ranks in a group. The number of all ranks must be a multiple of it.
        name: The handler's label in messages and params.

    Raises:
        TypeError: `plan` is not a dict of styles, or is empty.
        ValueError: `size` is not a positive integer, or the plan names a layer that the model lacks. During the run,
            also if the plan would untie two weights, or the ranks of a group get different batches.

    Examples:
        Under `torchrun --nproc-per-node 2`, each rank would compute 4 of the 8 hidden features.

        >>> import torch
        >>> from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
        >>> from camshaft import Engine, Loader, TrainStep
        >>> from camshaft.handlers import TensorParallel
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), torch.nn.MSELoss()))
        >>> data = Loader(torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 1)), 4)
        >>> engine.attach(TensorParallel({"0": ColwiseParallel(), "2": RowwiseParallel()}, size=2)).run(data).step
        2
    """

    needs = "step"
    claims = (Claim.SPLIT_LAYERS,)
    reported_metrics = ()

    def __init__(self, plan: Mapping[str, ParallelStyle], size: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        check_integer("size", size)
        if not isinstance(plan, Mapping) or not plan or not all(isinstance(s, ParallelStyle) for s in plan.values()):
            raise TypeError("plan must map module names to styles, such as {'up': ColwiseParallel()}.")
        self.plan = dict(plan)
        self.size = size
        self._applied = self._compared = False

    def on_attach(self, attachment: Attachment) -> None:
        names = [name for name, _ in attachment.run.state.model.named_modules()]
        for pattern in self.plan:
            if not any(name.count(".") == pattern.count(".") for name in fnmatch.filter(names, pattern)):
                raise ValueError(f"The plan names {pattern!r}, which the model lacks.{suggest(pattern, names)}")
        attachment.need_layout(tensor_size=self.size)

    @on(Events.STARTED, phase=Phase.PARTITION)
    def _partition(self, engine: Engine) -> None:
        state = run_of(engine).state
        if state.layout.tensor_size > 1 and not self._applied:
            self._applied = True
            start_equal(run_of(engine))
            keep_generators_apart(state, state.layout.weight_mesh["tensor"])
            with optimizers_following(state):
                parallelize_module(state.model, state.layout.weight_mesh["tensor"], self.plan)

    @on(Events.STARTED, phase=Phase.PLAN)
    def _share_randomness(self, engine: Engine) -> None:
        """Peers compute one model, so they need the same dropout masks, with or without `Seed`."""
        if self._applied and not run_of(engine).state.resumed:
            peers = self._of_peers(engine, [fingerprint(torch.get_rng_state()), torch.initial_seed()])
            if any(peer != peers[0] for peer in peers):
                seed_all(derive_seed(*peers[0]))

    @on(Events.ITERATION_STARTED, phase=Phase.SYNC)
    def _compare_batches(self, engine: Engine) -> None:
        if self._applied and not self._compared:
            self._compared = True
            if len(set(self._of_peers(engine, fingerprint(run_of(engine).state.batch)))) > 1:
                raise ValueError(
                    "Tensor-parallel peers need the same batches, but the ranks of this group got different ones. "
                    "Use camshaft.Loader, which gives all ranks of a group the same batch."
                )

    def _of_peers(self, engine: Engine, value: Any) -> list[Any]:
        layout = run_of(engine).state.layout
        return gather_json(layout, value)[layout.replica * self.size :][: self.size]

    @on(Events.GRADIENTS_READY, phase=Phase.PARTITION)
    @same_on_all_ranks
    def _complete_sums(self, engine: Engine) -> None:
        """Under sequence parallelism each peer has only its share of a replicated weight's gradient."""
        for parameter in run_of(engine).state.model.parameters() if self._applied else ():
            gradient = parameter.grad
            if isinstance(gradient, DTensor) and any(place.is_partial() for place in gradient.placements):
                parameter.grad = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]

    @on(Events.GRADIENTS_READY, phase=Phase.FINISH)
    @same_on_all_ranks
    def _allow_mixed_tensors(self, engine: Engine) -> None:
        if self._applied:  # a fused optimizer gets split and whole weights in one call
            run_of(engine).state.update_contexts.enter_context(implicit_replication())
