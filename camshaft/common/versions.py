"""The versions that a run was made with."""

import platform
from importlib.metadata import PackageNotFoundError, version

import ignite
import torch


def versions() -> dict[str, str]:
    """Return the versions of camshaft, torch, ignite and Python.

    Returns:
        The versions by name. That of camshaft is "not installed" if it runs from a folder that pip does not know.

    Examples:
        >>> from camshaft.kit import versions
        >>> list(versions())
        ['camshaft', 'torch', 'ignite', 'python']
    """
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
