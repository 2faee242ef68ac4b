"""Data parallelism with whole replicas."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.foreign import ForeignStep
from camshaft.core.handler import on
from camshaft.core.options import check_positive
from camshaft.core.run import run_of
from camshaft.core.state import State
from camshaft.core.trainee import named_parameters
from camshaft.distributed.layout import DEFAULT_TIMEOUT
from camshaft.parallel.replicas import Replicas, average_gradients, start_equal


class GradientSync(Replicas):
    """Make all ranks take the update of their joint batch. In one process it does nothing.

    It joins the group that torchrun or SLURM describes, or uses yours: NCCL on CUDA, gloo on CPU.
    DDP reduces once a window, overlapped with the backward pass; your model stays unwrapped.
    With `uneven="fill"` a rank that has run out of data takes part at zero weight; "stop" ends the
    epoch with the shortest rank. `check` compares the ranks' gradient norms at every step.
    """

    needs = "model"

    def __init__(
        self,
        uneven: str = "fill",
        *,
        find_unused_parameters: bool = False,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 25,
        check: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        name: str | None = None,
    ) -> None:
        super().__init__(uneven=uneven, broadcast_buffers=broadcast_buffers, check=check, timeout=timeout, name=name)
        check_positive("bucket_cap_mb", bucket_cap_mb)
        self.find_unused_parameters = find_unused_parameters
        self.bucket_cap_mb = bucket_cap_mb
        self._state: State | None = None
        self._parameters: list[nn.Parameter] = []
        self._trained: list[bool] = []
        self._ddp: DistributedDataParallel | None = None

    @on(Events.STARTED, phase=Phase.DISTRIBUTE)
    def distribute(self, engine: Engine) -> None:
        run, state = run_of(engine), engine.state
        if state.layout.replicas == 1:
            return
        if self._state is not state:
            start_equal(state)
        self._state, self._ddp = state, None
        self._parameters = list(named_parameters(state.model, state.loss_fn).values())
        # DDP must be the one to call the model, and cannot hold tensor-parallel weights.
        if not isinstance(run.step, ForeignStep) and state.layout.tensor_size == 1:
            self._trained = []
            run.wiring.around_pass = self._through_ddp

    @on(Events.STEP_STARTED, phase=Phase.FINISH)
    def follow_frozen_parts(self, engine: Engine) -> None:
        """DDP syncs what was trainable when it was built, so it is built again when that changes."""
        if run_of(engine).wiring.around_pass is None:
            return
        trained = [parameter.requires_grad for parameter in self._parameters]
        if trained == self._trained:
            return
        self._trained, self._ddp = trained, None
        holder = _Holder(engine.state.model, [p for p in self._parameters if p.requires_grad])
        self._ddp = DistributedDataParallel(
            holder,
            init_sync=False,
            bucket_cap_mb=self.bucket_cap_mb,
            find_unused_parameters=self.find_unused_parameters,
            gradient_as_bucket_view=True,
        )
        if not self.find_unused_parameters and not holder.sparse:
            # DDP lays its buckets out anew after its first pass, which changes the order of the sums.
            # With an empty pass first, a resumed run adds in the same order as an uninterrupted one.
            self._ddp(lambda: sum(parameter.sum() * 0 for parameter in holder.trained).real).backward()
            holder.zero_grad()

    def _through_ddp(self, objective: Callable[[], Tensor], reduce: bool) -> Tensor:
        assert self._ddp is not None and self._state is not None
        if not reduce:
            self._state.batch_contexts.enter_context(self._ddp.no_sync())
        result: Tensor = self._ddp(objective)
        return result

    @on(Events.BACKWARD_COMPLETED, phase=Phase.SYNC)
    def check_all_reduced(self, engine: Engine) -> None:
        if self._ddp is None:
            return
        try:
            self._ddp._check_reducer_finalized()
        except RuntimeError as error:
            raise RuntimeError(
                "Some trainable parameters got no gradient, so the ranks could not be synchronised. "
                "Freeze them, or use GradientSync(find_unused_parameters=True)."
            ) from error

    @on(Events.GRADIENTS_READY, phase=Phase.SYNC)
    def average(self, engine: Engine) -> None:
        state, window = engine.state, engine.state.window
        if self._ddp is not None or state.layout.replicas == 1 or not window.count:
            return
        if isinstance(run_of(engine).step, ForeignStep):  # its gradients are those of this rank's own mean
            if window._own_count:
                window.scale_gradients(float(window._own_count) * state.layout.data_size / window.count)
            else:
                window._drop_gradients()
        average_gradients(state, (p for each in window._optimizers for g in each.param_groups for p in g["params"]))


class _Holder(nn.Module):
    """Shows DDP the parameters, and lets it wrap the user's own forward function and loss."""

    def __init__(self, model: nn.Module, trained: list[nn.Parameter]) -> None:
        super().__init__()
        # DDP expects a sparse gradient only where it sees the embedding itself.
        embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self.sparse = nn.ModuleList(m for m in embeddings if m.sparse and m.weight.requires_grad)
        self.trained = nn.ParameterList(trained)

    def forward(self, objective: Callable[[], Tensor]) -> Tensor:
        return objective()
