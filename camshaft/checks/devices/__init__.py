"""Would this model run on a GPU, and where is each tensor? Answered on a machine that has none."""

from camshaft.checks.devices.check import check_devices
from camshaft.checks.devices.locate import locate_tensors

__all__ = ["check_devices", "locate_tensors"]
