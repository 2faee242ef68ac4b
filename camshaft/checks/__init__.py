"""The promises, tried on the user's own model."""

from camshaft.checks.devices import check_devices, locate_tensors
from camshaft.checks.resume import check_resume
from camshaft.checks.split import check_split

__all__ = ["check_devices", "check_resume", "check_split", "locate_tensors"]
