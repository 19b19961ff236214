"""The `dszero` command."""

import argparse
import sys
from importlib.metadata import version

from dszero.cli import checkpoint, plan, train
from dszero.errors import DSZeroError


def main() -> None:
    parser = argparse.ArgumentParser(prog="dszero", description="DeepSpeed ZeRO for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=version("dszero"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train a model; takes Hydra overrides such as strategy.stage=3")
    planner = commands.add_parser("plan", help="predict the memory of `train`, and find the settings that fit")
    plan.add_arguments(planner)
    checkpoint.add_commands(commands.add_parser("checkpoint", help="inspect, convert or export a checkpoint"))
    try:
        if sys.argv[1:2] == ["train"]:  # Hydra reads its own arguments.
            train.main()
        elif sys.argv[1:2] == ["plan"]:  # Options may stand between the overrides.
            plan.main(planner.parse_intermixed_args(sys.argv[2:]))
        else:
            arguments = parser.parse_args()
            arguments.run(arguments)
    except DSZeroError as error:
        sys.exit(f"dszero.{type(error).__name__}: {error}")
