"""The `dszero` command."""

import argparse
import sys
from importlib.metadata import version

from dszero.cli import checkpoint, doctor, plan, train, verify
from dszero.cli.terminal import exit_with
from dszero.errors import DSZeroError


def main() -> None:
    parser = argparse.ArgumentParser(prog="dszero", description="DeepSpeed ZeRO for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=version("dszero"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train a model; takes Hydra overrides such as strategy.stage=3")
    with_overrides = {
        "plan": (plan, "predict the memory of `train`, and find the settings that fit"),
        "verify": (verify, "compare a few steps of `train` with DDP's"),
    }
    for name, (command, purpose) in with_overrides.items():
        command.add_arguments(commands.add_parser(name, help=purpose))
    checkpoint.add_commands(commands.add_parser("checkpoint", help="inspect, verify, convert or export a checkpoint"))
    doctor.add_arguments(commands.add_parser("doctor", help="check this machine and its packages"))

    name, *rest = sys.argv[1:] or [""]
    try:
        if name == "train" and "--version" in rest:
            parser.parse_args(["--version"])
        elif name == "train":  # Hydra reads its own arguments.
            train.main()
        elif name in with_overrides:  # Options may appear between the overrides.
            with_overrides[name][0].main(commands.choices[name].parse_intermixed_args(rest))
        else:
            arguments = parser.parse_args()
            arguments.run(arguments)
    except DSZeroError as error:
        exit_with(error, on_all_ranks=name == "verify")
