"""The versions that a run was made with."""

import platform
from importlib.metadata import PackageNotFoundError, version

import ignite
import torch


def versions() -> dict[str, str]:
    """Return the versions of camshaft, torch, ignite and Python, by name."""
    try:
        own = version("camshaft")
    except PackageNotFoundError:
        own = "not installed"
    return {
        "camshaft": own,
        "torch": str(torch.__version__),
        "ignite": ignite.__version__,
        "python": platform.python_version(),
    }
