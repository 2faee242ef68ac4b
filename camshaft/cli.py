"""The `camshaft` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from camshaft.auto.hardware import doctor
from camshaft.common.notices import notify, printable
from camshaft.common.versions import versions
from camshaft.sinks.mlflow_sync import sync
from camshaft.storage.errors import CheckpointError
from camshaft.storage.folder import RunFolder
from camshaft.storage.manifest import NAME, Manifest, read_manifest, verify
from camshaft.storage.retention import ranking
from camshaft.storage.weights import export


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="camshaft", description="Look after training runs.")
    parser.add_argument("--version", action="version", version=versions()["camshaft"])
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="list and verify the checkpoints in a folder")
    inspect.add_argument("directory", type=Path)
    export = commands.add_parser("export", help="write a checkpoint's weights as one safetensors file")
    export.add_argument("directory", type=Path)
    export.add_argument("file", type=Path)
    export.add_argument("--which", default="newest", help="newest (the default), best, or a step")
    export.add_argument("--weights", default="scored", choices=("scored", "raw", "ema"))
    sync = commands.add_parser("sync", help="send spooled metrics to MLflow")
    sync.add_argument("spool", type=Path, nargs="?", default=Path(".camshaft/spool"))
    sync.add_argument("--tracking-uri", help="instead of the one that the run was given")
    commands.add_parser("doctor", help="print the hardware, back ends and versions")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        if args.command == "inspect":
            return _inspect(args.directory)
        if args.command == "sync":
            return sync(args.spool, args.tracking_uri)
        if args.command == "export":
            which = int(args.which) if args.which.isdecimal() else args.which
            export(args.directory, args.file, which=which, weights=args.weights)
            print(printable(f"Wrote {args.file}"))
        else:
            print(printable(doctor()))
    except (CheckpointError, OSError, ValueError) as error:
        notify(str(error))
        return 1
    return 0


def _inspect(directory: Path) -> int:
    folder = RunFolder(directory)
    paths = [directory] if (directory / NAME).exists() else [folder.step_path(step) for step in folder.steps()[::-1]]
    if not paths:
        raise CheckpointError(f"{directory} holds no checkpoint.")
    whole: dict[Path, Manifest] = {}
    problems: dict[Path, str] = {}
    for path in paths:
        try:
            manifest = read_manifest(path)
            verify(path, manifest, manifest.files)
            whole[path] = manifest
        except CheckpointError as error:
            problems[path] = str(error)
    ranked_by = next((each.ranked_by for each in reversed(whole.values()) if each.ranked_by), None)
    best = ranking({each.step: each for each in whole.values()}, ranked_by)[:1]
    for path in paths:
        summary = f"DAMAGED  {problems[path]}" if path in problems else _summary(whole[path], best)
        print(printable(f"{path.name}  {summary}"))
    return 1 if problems else 0


def _summary(manifest: Manifest, best: list[int]) -> str:
    size = sum(entry["bytes"] for entry in manifest.files.values()) / 1e6
    scores = [
        f"{name}={value:.6g}" for name, value in manifest.scores.items() if name in (manifest.ranked_by or [name])
    ]
    kind = "weights only" if manifest.weights_only else "resumable"
    columns = ["ok", f"{kind:12}", f"{size:9.2f} MB", f"ranks={manifest.ranks['world']}", *scores[:3]]
    return "  ".join([*columns, *(["best"] if manifest.step in best else [])])


if __name__ == "__main__":
    sys.exit(main())
