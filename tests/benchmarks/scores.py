"""The CRPS, forward and backward."""

import scoringrules
import torch

from camshaft.ensemble import crps
from tests.benchmarks.timing import Row, interleave, now, ratios


def theirs(members, target):
    return scoringrules.crps_ensemble(target, members, 1, estimator="pwm", backend="torch").mean()


def crps_speed(device):
    torch.set_num_threads(1)
    for size, target_ratio in ((4, 3), (16, 3), (64, 3)):
        members, target = (
            torch.randn(4, size, 16384, device=device, requires_grad=True),
            torch.randn(4, 16384, device=device),
        )

        def side(score, members=members, target=target):
            started = now(device)
            torch.autograd.grad(score(members, target), members)
            return now(device) - started

        with torch.device(device):  # scoringrules makes its weights on the default device
            torch.testing.assert_close(crps(members, target), theirs(members, target), check_dtype=False)
            seconds = interleave({"ours": lambda: side(crps), "theirs": lambda: side(theirs)}, 15)
        yield Row(f"CRPS, {size} members: scoringrules / ours", ratios(seconds, "theirs", "ours"), f">= {target_ratio}")
