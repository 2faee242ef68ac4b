"""Who ran what, under MLflow's own tag names."""

import getpass
import os
import subprocess
import sys
from contextlib import suppress


def source_tags() -> dict[str, str]:
    tags = {"mlflow.source.type": "LOCAL", "mlflow.source.name": _script() or "<console>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    return tags


class GitQuery:
    """Asks git for the script's commit in the background, since a network disk can make that slow."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        with suppress(OSError):  # no git
            self._process = subprocess.Popen(
                ["git", "rev-parse", "HEAD", "--abbrev-ref", "HEAD"],
                cwd=os.path.dirname(_script()) or None,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                errors="replace",
            )

    def take(self, *, last_chance: bool) -> dict[str, str]:
        """The tags, once. Empty while git is at work, and outside a repository."""
        process = self._process
        if process is None or (process.poll() is None and not last_chance):
            return {}
        self._process = None
        with process:
            try:
                lines = process.communicate(timeout=0.5)[0].splitlines()
            except subprocess.TimeoutExpired:
                process.kill()
                return {}
        if process.returncode or len(lines) != 2:
            return {}
        return {"mlflow.source.git.commit": lines[0], "mlflow.source.git.branch": lines[1]}


def _script() -> str:
    return getattr(sys.modules.get("__main__"), "__file__", None) or ""
