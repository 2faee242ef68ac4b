"""What can go wrong with a checkpoint."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, read or fitted to the run."""


class Damaged(CheckpointError):
    """This checkpoint is not what was written, so an older one may serve instead."""
