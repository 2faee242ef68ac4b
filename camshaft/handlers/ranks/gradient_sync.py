"""Data parallelism with whole replicas."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from camshaft import Engine, Events, Phase, State, on
from camshaft.kit import Attachment, check_flags, check_positive, named_parameters, run_of, same_on_all_ranks

from .replicas import DEFAULT_TIMEOUT, Replicas, average_gradients, start_equal


class GradientSync(Replicas):
    """Keep a whole copy of the model on each rank, and give all ranks the update of their joint batch.

    The handler uses torch's DDP, and does nothing in one process. It joins the process group that torchrun or SLURM
    describes, with NCCL on CUDA and gloo on a CPU, or uses a group that you have made. All ranks start from the first
    rank's weights. A model on the host is sent to the other ranks only if the ranks' checksums differ.

    Gradients are reduced once per update, while its last backward pass runs. With `TensorParallel`, or on an adopted
    ignite engine, they are reduced after the backward pass instead. Your model stays unwrapped, and you may unfreeze
    parts of it during the run.

    Args:
        uneven: What happens when some ranks run out of data before the others. With "fill", such a rank repeats a
            batch at zero weight, with `state.filler` set, and changes no buffer. With "stop", the epoch ends with
            the shortest rank, and a warning says what was dropped.
        find_unused_parameters: Set this if a trainable parameter may get no gradient in a step.
        broadcast_buffers: Whether all ranks take the first rank's buffers after each update. A buffer with
            `persistent=False` is treated as a cache, and each rank keeps its own.
        bucket_cap_mb: The size of the buckets in which DDP reduces gradients, in MiB.
        check: Whether to compare the ranks' gradient norms at every step.
        timeout: The seconds for which a collective waits for a silent rank.
        name: The handler's label in messages and params.

    Raises:
        ValueError: An option is out of range, the model is in DDP or FSDP already, or the ranks have built different
            models.
        TypeError: A flag is not True or False.
        RuntimeError: During the run, a trainable parameter got no gradient and `find_unused_parameters` is off. With
            `check`, also if the ranks' gradient norms differ by more than 1e-6, or only some of them are finite.

    Examples:
        The same script runs under `python` and under `torchrun --nproc-per-node 2`.

        >>> import torch
        >>> from camshaft import Engine, Loader, TrainStep
        >>> from camshaft.handlers import GradientSync
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> data = Loader(torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1)), 4)
        >>> state = engine.attach(GradientSync()).run(data)
        >>> state.layout.world_size, state.step
        (1, 4)
    """

    needs = "model"
    reported_metrics = ()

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
        check_flags(find_unused_parameters=find_unused_parameters)
        self.find_unused_parameters = find_unused_parameters
        self.bucket_cap_mb = bucket_cap_mb
        self._state: State | None = None
        self._parameters: list[nn.Parameter] = []
        self._uses_ddp = False
        #: By the name of the step, the ids of the parameters that it trains. Each such set has its own DDP.
        self._trained: dict[str, tuple[int, ...]] = {}
        self._wrappers: dict[tuple[int, ...], DistributedDataParallel] = {}
        self._ddp: DistributedDataParallel | None = None

    def on_attach(self, attachment: Attachment) -> None:
        super().on_attach(attachment)
        attachment.wrap_passes(self._through_ddp, Phase.DISTRIBUTE)

    @on(Events.STARTED, phase=Phase.DISTRIBUTE)
    def _distribute(self, engine: Engine) -> None:
        run = run_of(engine)
        state = run.state
        if state.layout.replicas < self._fewest_ranks:
            return
        if self._state is not state:
            start_equal(run)
        self._state, self._ddp, self._trained, self._wrappers = state, None, {}, {}
        self._parameters = list(named_parameters(state.model, state.loss_fn).values())
        # DDP must be the one to call the model, and cannot hold tensor-parallel weights.
        self._uses_ddp = run.step is not None and state.layout.tensor_size == 1

    @on(Events.STEP_STARTED, phase=Phase.FINISH)
    def _follow_frozen_parts(self, engine: Engine) -> None:
        """DDP syncs what was trainable when it was built, so it is built again when that changes."""
        if not self._uses_ddp:
            return
        state = run_of(engine).state
        own = dict.fromkeys(_parameters_of(state.window.optimizers)) if state.window.turn else self._parameters
        trained = [parameter for parameter in own if parameter.requires_grad]
        key = self._trained[state.window.turn] = tuple(map(id, trained))
        self._ddp = self._wrappers.get(key)
        if self._ddp is None:
            self._wrappers = {ids: each for ids, each in self._wrappers.items() if ids in self._trained.values()}
            self._ddp = self._wrappers[key] = self._wrap(_Holder(state.model, trained))

    def _wrap(self, holder: "_Holder") -> DistributedDataParallel:
        ddp = DistributedDataParallel(
            holder,
            init_sync=False,
            bucket_cap_mb=self.bucket_cap_mb,
            find_unused_parameters=self.find_unused_parameters,
            gradient_as_bucket_view=True,
        )
        if not self.find_unused_parameters and not holder.sparse:
            # DDP lays its buckets out anew after its first pass, which changes the order of the sums.
            # With an empty pass first, a resumed run adds in the same order as an uninterrupted one.
            ddp(lambda: sum(parameter.sum() * 0 for parameter in holder.trained).real).backward()
            holder.zero_grad()
        return ddp

    def _through_ddp(self, forward: Callable[[], Tensor], last: bool) -> Tensor:
        if self._ddp is None or self._state is None:
            return forward()
        if not last:
            self._state.batch_contexts.enter_context(self._ddp.no_sync())
        result: Tensor = self._ddp(forward)
        return result

    @on(Events.BACKWARD_COMPLETED, phase=Phase.SYNC)
    @same_on_all_ranks
    def _check_all_reduced(self, engine: Engine) -> None:
        if self._ddp is None:
            return
        try:
            self._ddp._check_reducer_finalized()
        except RuntimeError as error:
            raise RuntimeError(
                "Some trainable parameters got no gradient, so the ranks could not be synchronised. "
                "Freeze them, or use GradientSync(find_unused_parameters=True). In AutoTrainer that option is "
                "ddp_find_unused_parameters."
            ) from error

    @on(Events.EXCEPTION_RAISED, phase=Phase.SYNC)
    def _explain(self, engine: Engine, error: BaseException) -> None:
        if "mark a variable ready only once" in str(error):
            error.add_note(
                "DDP cannot follow reentrant activation checkpointing here, and camshaft has no static_graph option. "
                "Call torch's checkpoint with use_reentrant=False. For a Hugging Face model, call "
                "gradient_checkpointing_enable(gradient_checkpointing_kwargs={'use_reentrant': False})."
            )

    @on(Events.GRADIENTS_READY, phase=Phase.SYNC)
    @same_on_all_ranks
    def _average(self, engine: Engine) -> None:
        state = run_of(engine).state
        if self._ddp is not None or state.layout.replicas == 1 or not state.window.count:
            return
        average_gradients(state, _parameters_of(state.window.optimizers))


def _parameters_of(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


class _Holder(nn.Module):
    """The module that DDP wraps. It holds the parameters, and calls the user's forward function and loss."""

    def __init__(self, model: nn.Module, trained: list[nn.Parameter]) -> None:
        super().__init__()
        # DDP expects a sparse gradient only where it sees the embedding itself.
        embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self.sparse = nn.ModuleList(m for m in embeddings if m.sparse and any(m.weight is each for each in trained))
        self.trained = nn.ParameterList(trained)

    def forward(self, objective: Callable[[], Tensor]) -> Tensor:
        return objective()
