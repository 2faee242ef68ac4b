"""Having a watched evaluator read only its own share of a `Loader`."""

from ignite.engine import Engine as IgniteEngine
from torch.distributed.fsdp import FSDPModule

from camshaft import Engine, Loader
from camshaft.kit import Run, launch


def end_with_own_share(evaluator: IgniteEngine, prefix: str, run: Run | None) -> None:
    """Call it on the evaluator's STARTED. To fill `len(loader)`, ignite would read a short rank's first batch again.

    Every rank knows all ranks' numbers of batches, so they all raise or none does.
    """
    loader, length = evaluator.state.dataloader, evaluator.state.epoch_length
    if not isinstance(loader, Loader):
        return
    batches = loader.batches_per_rank()
    if length not in (None, max(batches)) or min(batches) == max(batches):  # any other length was set by the user
        return
    if not min(batches):
        problem, remedy = "ignite cannot run with no batch", "Give the Loader a smaller batch_size, or use Validate."
    elif run is not None and any(isinstance(module, FSDPModule) for module in run.state.model.modules()):
        problem, remedy = "a sharded model needs every rank in every forward pass", "Use Validate."
    elif isinstance(evaluator, Engine):
        problem, remedy = "camshaft's Engine would repeat a batch", "Use an ignite Engine, or use Validate."
    else:
        evaluator.state.epoch_length = batches[launch().rank]
        return
    raise ValueError(
        f"The evaluator of {prefix}/... cannot count each sample once: its Loader gives some ranks {max(batches)} "
        f"batches and others {min(batches)}, and {problem}. {remedy}"
    )
