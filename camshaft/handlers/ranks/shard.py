"""Data parallelism with sharded weights, gradients and optimizer state."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

from camshaft import Engine, Events, Phase, on
from camshaft.kit import (
    Attachment,
    Claim,
    check_flags,
    check_integer,
    launch,
    named_parameters,
    notify,
    run_of,
    same_on_all_ranks,
)

from .rebind import optimizers_following
from .replicas import DEFAULT_TIMEOUT, Replicas, average_gradients, start_equal
from .units import DEFAULT_MIN_PARAMS, check_layers, roots_of, shard_units
from .usage import Usage


class Shard(Replicas):
    """FSDP2, in place of `GradientSync`. In one process it does nothing.

    Each unit is gathered only while it computes. The units are the modules of the classes
    `layers`, or else the smallest modules with `min_params` parameters. `hybrid` shards within
    groups (True: a node) and replicates across them. `reduce_every_batch` keeps only sharded
    gradients during a window; without it they are whole, and are reduced once. `prefetch` is how
    many units ahead to gather; at 0, FSDP's own overlap remains. An optimizer and a scheduler
    that were built beforehand keep working.
    """

    needs = "step"
    reported_metrics = ()

    def __init__(
        self,
        layers: type[nn.Module] | Iterable[type[nn.Module]] | None = None,
        min_params: int = DEFAULT_MIN_PARAMS,
        hybrid: bool | int = False,
        cpu_offload: bool = False,
        *,
        uneven: str = "fill",
        reshard_after_forward: bool = True,
        prefetch: int = 0,
        reduce_every_batch: bool = True,
        broadcast_buffers: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        name: str | None = None,
    ) -> None:
        super().__init__(uneven=uneven, broadcast_buffers=broadcast_buffers, check=False, timeout=timeout, name=name)
        check_integer("min_params", min_params)
        check_integer("prefetch", prefetch, minimum=0)
        check_flags(
            cpu_offload=cpu_offload, reshard_after_forward=reshard_after_forward, reduce_every_batch=reduce_every_batch
        )
        if not isinstance(hybrid, bool):
            check_integer("hybrid", hybrid)
        self.layers = (layers,) if isinstance(layers, type) else None if layers is None else tuple(layers)
        self.min_params = min_params
        self.hybrid = hybrid
        self.cpu_offload = cpu_offload
        self.reshard_after_forward = reshard_after_forward
        self.prefetch = prefetch
        self.reduce_every_batch = reduce_every_batch
        self._roots: list[Any] = []
        self._units: list[Any] = []
        self._usage: Usage | None = None

    def on_attach(self, attachment: Attachment) -> None:
        super().on_attach(attachment)
        check_layers(attachment.run.state.model, self.layers)  # these fail now, even in one process
        self._roots = roots_of({name: step.model for name, step in attachment.run.steps.items()})
        if launch().world_size > 1:
            attachment.claim(Claim.PLACE_MODEL)
        if self.hybrid:
            attachment.need_layout(shard_size="node" if self.hybrid is True else self.hybrid)
        if not self.reduce_every_batch:
            attachment.wrap_passes(self._reduce_only_at_the_end, Phase.DISTRIBUTE)

    @on(Events.STARTED, phase=Phase.DISTRIBUTE)
    def shard(self, engine: Engine) -> None:
        run = run_of(engine)
        state, layout = run.state, run.state.layout
        if layout.world_size == 1 and self.cpu_offload:
            notify("Shard does nothing in one process, so nothing is offloaded.")
        if layout.world_size == 1 or all(isinstance(root, FSDPModule) for root in self._roots):
            return
        embeddings = [part for part in state.model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        if any(embedding.sparse and embedding.weight.requires_grad for embedding in embeddings):
            raise ValueError("Sparse gradients cannot be sharded. Build the embedding with sparse=False.")
        start_equal(run)
        replicated = (layout.shard_size or layout.replicas) < layout.replicas
        mesh = layout.weight_mesh[("replicate", "shard") if replicated else ("shard",)]
        offload = CPUOffloadPolicy(pin_memory=state.device.type == "cuda") if self.cpu_offload else OffloadPolicy()
        inner = {root: shard_units(root, self.layers, self.min_params) for root in self._roots}
        self._units = [unit for root, layers in inner.items() for unit in (*layers, root)]
        scalars = {parameter for parameter in state.model.parameters() if parameter.ndim == 0}  # cannot be cut
        for parameter in scalars:
            parameter.data = parameter.data.to(state.device)
        with optimizers_following(state):
            for unit in self._units:
                # The root's backward pass comes straight after its forward pass.
                reshard = self.reshard_after_forward and unit not in inner
                fully_shard(
                    unit,
                    mesh=mesh,
                    reshard_after_forward=reshard,
                    offload_policy=offload,
                    ignored_params=scalars,
                )
        self._usage = Usage(state, self._units)
        for layers in inner.values() if self.prefetch else ():
            self._set_prefetch(layers)

    def _set_prefetch(self, layers: list[Any]) -> None:
        for index, unit in enumerate(layers):
            unit.set_modules_to_forward_prefetch(layers[index + 1 : index + 1 + self.prefetch])
            unit.set_modules_to_backward_prefetch(layers[max(index - self.prefetch, 0) : index][::-1])

    @on(Events.STEP_STARTED, phase=Phase.DISTRIBUTE)
    def start_counting(self, engine: Engine) -> None:
        if self._usage is not None:
            self._usage.start()

    def _reduce_only_at_the_end(self, forward: Callable[[], Tensor], last: bool) -> Tensor:
        for root in self._roots if self._units else ():
            root.set_requires_gradient_sync(last)
        return forward()

    @on(Events.GRADIENTS_READY, phase=Phase.SYNC)
    @same_on_all_ranks
    def average_the_rest(self, engine: Engine) -> None:
        state = run_of(engine).state
        if self._usage is not None:
            self._reshard()
            self._usage.settle()
            parameters = named_parameters(state.model, state.loss_fn).values()
            average_gradients(state, (parameter for parameter in parameters if type(parameter) is nn.Parameter))

    @on(Events.EXCEPTION_RAISED, phase=Phase.SYNC)
    def explain(self, engine: Engine, error: BaseException) -> None:
        if self._units and "storage of size 0" in str(error):
            error.add_note(
                "A weight was used after Shard had freed it. A gradient of a gradient does that, as in a gradient "
                "penalty, and FSDP cannot follow it. Use GradientSync."
            )

    @on(Events.VALIDATION_STARTED, phase=Phase.DISTRIBUTE)
    def reshard_afterwards(self, engine: Engine) -> None:
        # With no backward pass to free them, whole and soon stale weights would stay.
        self._reshard()
        run_of(engine).state.validation_contexts.callback(self._reshard)

    @on(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.RUN_ENDING, phase=Phase.MEASURE)
    def reshard_after_users(self, engine: Engine) -> None:
        if not run_of(engine).state.window.is_open:
            self._reshard()

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()
