"""`camshaft sync`: send what runs left in their spools."""

import os
from pathlib import Path

from camshaft.common.credentials import without_credentials
from camshaft.common.notices import notify
from camshaft.sinks.delivery import destination
from camshaft.sinks.delivery.process import SenderProcess
from camshaft.sinks.delivery.reader import read_header
from camshaft.sinks.delivery.spool import is_being_written, segments


def sync(spool: Path, tracking_uri: str | None = None) -> int:
    """Send a spool folder, or one run's spool, and return an exit status.

    Each run goes where it was meant to, unless `tracking_uri` names another place.
    """
    spool = Path(spool).expanduser().absolute()
    try:
        if tracking_uri is not None:
            destination.check_uri(tracking_uri)
        if not spool.is_dir():
            raise ValueError(f"There is no spool at {spool}. A run's spool is removed once it is sent.")
        runs = [folder for folder in (spool, *sorted(spool.iterdir())) if segments(folder)]
    except (OSError, ValueError) as error:
        notify(str(error))
        return 1
    if not runs:
        notify(f"Nothing in {spool} is waiting to be sent.")
    failures = 0
    # Oldest first, so that a rewound run finds the one that it links to.
    for run in sorted(runs, key=lambda folder: [segment.name for segment in segments(folder)]):
        try:
            failures += not _sync_run(run, tracking_uri)
        except (OSError, ValueError) as error:
            notify(str(error))
            failures += 1
    return 1 if failures else 0


def _sync_run(run: Path, uri: str | None) -> bool:
    waiting = segments(run)
    if not waiting or is_being_written(waiting[-1]):
        notify(f"Skipped {run}: its training is running, and will send this spool by itself.")
        return True
    header = [read_header(segment) for segment in waiting][-1]
    folder = None
    if uri is None:
        uri = header["tracking_uri"]
        # The spool holds no credentials, but the environment may have the same URI with them.
        if without_credentials(os.environ.get("MLFLOW_TRACKING_URI", "")) == uri:
            uri = os.environ["MLFLOW_TRACKING_URI"]
        database = destination.sqlite_file(uri)
        if header.get("folder") and os.path.isdir(header["folder"]):
            folder = header["folder"]
        elif database is not None and not database.is_absolute():
            raise ValueError(f"{run} was meant for {uri} in a folder that is not on this machine. Give --tracking-uri.")
    sent = SenderProcess(waiting[-1], uri, folder).finish(urgent=False)
    if sent:
        notify(f"Sent {run.name} to {without_credentials(uri)}.")
    return sent
