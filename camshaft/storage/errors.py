"""What can go wrong with a checkpoint."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written or read, or does not fit the run.

    `engine.run` raises it when `Checkpoint` cannot save or resume, and `load_model` when it cannot load. The message
    names the cause. A run whose checkpoints cannot be read raises this error, and never starts afresh by itself.

    Examples:
        >>> import torch
        >>> from camshaft import CheckpointError, load_model
        >>> try:
        ...     load_model(torch.nn.Linear(4, 1), "runs/missing")
        ... except CheckpointError as error:
        ...     print(error)
        runs/missing does not exist.
    """


class Damaged(CheckpointError):
    """This checkpoint is not what was written, so an older one may serve instead."""
