"""Data parallelism with sharded weights, gradients and optimizer state."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase, PrivateEvents
from camshaft.core.handler import on
from camshaft.core.notices import notify
from camshaft.core.options import check_integer
from camshaft.core.run import Run, run_of
from camshaft.core.trainee import named_parameters
from camshaft.distributed.launch import launch
from camshaft.distributed.layout import DEFAULT_TIMEOUT
from camshaft.parallel.rebind import optimizers_following
from camshaft.parallel.replicas import Replicas, average_gradients, start_equal
from camshaft.parallel.units import DEFAULT_MIN_PARAMS, shard_units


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
        if not isinstance(hybrid, bool):
            check_integer("hybrid", hybrid)
        self.layers = (layers,) if isinstance(layers, type) else None if layers is None else tuple(layers)
        self.min_params = min_params
        self.hybrid = hybrid
        self.cpu_offload = cpu_offload
        self.reshard_after_forward = reshard_after_forward
        self.prefetch = prefetch
        self.reduce_every_batch = reduce_every_batch
        self._units: list[Any] = []

    def _wire(self, run: Run) -> None:
        super()._wire(run)
        shard_units(run.state.model, self.layers, self.min_params)  # bad layers fail now, even in one process
        run.wiring.places_model = launch().world_size > 1
        if self.hybrid:
            run.wiring.layout_options["shard_size"] = "node" if self.hybrid is True else self.hybrid

    @on(Events.STARTED, phase=Phase.DISTRIBUTE)
    def shard(self, engine: Engine) -> None:
        state, layout = engine.state, engine.state.layout
        if layout.world_size == 1 and self.cpu_offload:
            notify("Shard does nothing in one process, so nothing is offloaded.")
        if layout.world_size == 1 or isinstance(state.model, FSDPModule):
            return
        start_equal(state)
        replicated = (layout.shard_size or layout.replicas) < layout.replicas
        mesh = layout.weight_mesh[("replicate", "shard") if replicated else ("shard",)]
        offload = CPUOffloadPolicy(pin_memory=state.device.type == "cuda") if self.cpu_offload else OffloadPolicy()
        self._units = [*shard_units(state.model, self.layers, self.min_params), state.model]
        scalars = {parameter for parameter in state.model.parameters() if parameter.ndim == 0}  # cannot be cut
        for parameter in scalars:
            parameter.data = parameter.data.to(state.device)
        with optimizers_following(state):
            for unit in self._units:
                # The root's backward pass comes straight after its forward pass.
                reshard = self.reshard_after_forward and unit is not state.model
                fully_shard(
                    unit,
                    mesh=mesh,
                    reshard_after_forward=reshard,
                    offload_policy=offload,
                    ignored_params=scalars,
                )
        layers = self._units[:-1]
        for index, unit in enumerate(layers if self.prefetch else ()):
            unit.set_modules_to_forward_prefetch(layers[index + 1 : index + 1 + self.prefetch])
            unit.set_modules_to_backward_prefetch(layers[max(index - self.prefetch, 0) : index][::-1])
        if not self.reduce_every_batch:
            run_of(engine).wiring.around_pass = self._reduce_only_at_the_end

    def _reduce_only_at_the_end(self, objective: Callable[[], Tensor], reduce: bool) -> Tensor:
        self._units[-1].set_requires_gradient_sync(reduce)
        return objective()

    @on(Events.GRADIENTS_READY, phase=Phase.SYNC)
    def average_the_rest(self, engine: Engine) -> None:
        state = engine.state
        if self._units:
            self._reshard()
            parameters = named_parameters(state.model, state.loss_fn).values()
            average_gradients(state, (parameter for parameter in parameters if type(parameter) is nn.Parameter))

    @on(Events.VALIDATION_STARTED, phase=Phase.DISTRIBUTE)
    def reshard_afterwards(self, engine: Engine) -> None:
        # With no backward pass to free them, whole and soon stale weights would stay.
        self._reshard()
        engine.state.validation_contexts.callback(self._reshard)

    @on(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | PrivateEvents.RUN_ENDING, phase=Phase.MEASURE)
    def reshard_after_users(self, engine: Engine) -> None:
        if not engine.state.window.is_open:
            self._reshard()

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()
