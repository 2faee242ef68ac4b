"""Seeding."""

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import check_integer, derive_seed, run_of, seed_all


class Seed(Handler):
    """Seed torch, `random` and numpy at the run's start.

    The model exists by then, so call `torch.manual_seed` yourself for its initial weights, unless `Materialize` draws
    them. A `Loader` has its own `seed` for the order of the data. A resumed run goes on with the checkpoint's random
    state instead.

    Each data-parallel or ensemble rank gets another seed, which is derived from `n`. Tensor-parallel peers compute one
    model together, so they share a seed.

    Args:
        n: The seed.
        name: The handler's label in messages and params.

    Raises:
        ValueError: `n` is not a whole number from 0 to 2**64 - 1.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Seed
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> _ = engine.attach(Seed(7)).run([(torch.ones(2, 4), torch.ones(2, 1))])
        >>> torch.initial_seed()
        7
    """

    claims = ("seed the run",)
    reported_metrics = ()

    def __init__(self, n: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        check_integer("n", n, minimum=0)
        if n >= 2**64:
            raise ValueError(f"n must be below 2**64, which is torch's limit for a seed, not {n}.")
        self.n = n

    def offered_seed(self) -> int:
        """The seed as it was given, which is the same on all ranks."""
        return int(self.n)

    @on(Events.STARTED, phase=Phase.SEED)
    def _seed(self, engine: Engine) -> None:
        replica = run_of(engine).state.layout.replica
        seed_all(derive_seed(self.n, replica) if replica else int(self.n))
