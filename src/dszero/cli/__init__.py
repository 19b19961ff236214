"""The `dszero` command."""

import argparse
import sys
from importlib.metadata import version

from dszero.cli import checkpoint, train
from dszero.errors import DSZeroError


def main() -> None:
    parser = argparse.ArgumentParser(prog="dszero", description="DeepSpeed ZeRO for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=version("dszero"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train a model; takes Hydra overrides such as strategy.stage=3")
    checkpoint.add_commands(commands.add_parser("checkpoint", help="inspect, convert or export a checkpoint"))
    try:
        if sys.argv[1:2] == ["train"]:  # Hydra reads its own arguments.
            train.main()
        else:
            arguments = parser.parse_args()
            arguments.run(arguments)
    except DSZeroError as error:
        sys.exit(f"dszero.{type(error).__name__}: {error}")
