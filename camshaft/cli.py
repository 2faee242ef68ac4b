"""The `camshaft` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from camshaft.auto.hardware import doctor
from camshaft.common.notices import notify, printable
from camshaft.common.paths import location
from camshaft.common.versions import versions
from camshaft.sinks.mlflow_sync import sync
from camshaft.storage.errors import CheckpointError
from camshaft.storage.listing import inspect
from camshaft.storage.weights import export

_DIRECTORY = "a run's or a step's folder, or its s3://, gs:// or az:// URL"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="camshaft", description="Look after training runs.")
    parser.add_argument("--version", action="version", version=versions()["camshaft"])
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("inspect", help="list and verify the checkpoints in a folder")
    listing.add_argument("directory", help=_DIRECTORY)
    listing.add_argument("--json", action="store_true", help="print one JSON list, with each checkpoint's settings")
    export = commands.add_parser("export", help="write a checkpoint's weights as one safetensors file, or as shards")
    export.add_argument("directory", help=_DIRECTORY)
    export.add_argument("file", type=Path, help="the file to write, or the folder for shards")
    export.add_argument("--which", default="newest", help="newest (the default), best, or a step")
    export.add_argument(
        "--weights",
        default="scored",
        choices=("scored", "raw", "ema"),
        help="those that validation saw (the default), the training weights, or their average",
    )
    export.add_argument("--model", help="the name of one model, where the run trained several")
    export.add_argument("--max-shard-size", help="write indexed shards of at most this size, such as 5GB")
    sync = commands.add_parser("sync", help="send to MLflow what runs could not deliver")
    sync.add_argument(
        "spool",
        type=Path,
        nargs="?",
        default=Path(".camshaft/spool"),
        help="a spool folder, or one run's folder in it (default: .camshaft/spool)",
    )
    sync.add_argument("--tracking-uri", help="the MLflow store to send to, in place of the one that the run was given")
    commands.add_parser("doctor", help="print the hardware, back ends and versions")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        status = _carry_out(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        return 1
    except (CheckpointError, ImportError, OSError, ValueError) as error:
        notify(str(error))
        return 1
    return status


def _carry_out(args: argparse.Namespace) -> int:
    if args.command == "inspect":
        return inspect(location("The folder", args.directory), as_json=args.json)
    if args.command == "sync":
        return sync(args.spool, args.tracking_uri)
    if args.command == "export":
        export(
            location("The folder", args.directory),
            args.file,
            which=int(args.which) if args.which.isdecimal() else args.which,
            weights=args.weights,
            model=args.model,
            max_shard_size=args.max_shard_size,
        )
        print(printable(f"Wrote {args.file}"))
    else:
        print(printable(doctor()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
