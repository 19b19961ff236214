"""`dszero verify`: checks that `dszero train` with these overrides gives the same results as DDP."""

import argparse
import sys
from typing import Any

from dszero.cli.sections import compose
from dszero.cli.train import quieten, set_default_devices, talk_over_loopback
from dszero.distributed import ranks
from dszero.errors import raise_problems
from dszero.verification.verify import verify

DIFFERS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="as for `dszero train`")
    parser.add_argument("--steps", type=int, default=5, help="optimizer steps to compare (default: 5)")
    parser.add_argument("--tolerance", type=float, help="by default 1e-5 in fp32, and 2e-2 in other precisions")


def main(arguments: argparse.Namespace) -> None:
    quieten()
    config, builder = compose(arguments.overrides)
    set_default_devices(config.trainer)
    builder.check("trainer", config.trainer)
    strategy = builder.build("strategy", config.strategy)
    callbacks = [builder.build(f"callbacks.{name}", config.callbacks[name]) for name in config.callbacks]
    raise_problems(builder.problems)
    flags = builder.arguments(config.trainer)
    talk_over_loopback(flags.get("num_nodes", 1))

    def checked(built: Any) -> Any:
        raise_problems(builder.problems)
        return built

    result = verify(
        lambda: checked(builder.build_module(config)),
        lambda: checked(builder.build("data", config.get("data"))),
        strategy=strategy,
        steps=arguments.steps,
        tolerance=arguments.tolerance,
        seed=config.seed,
        **{**flags, "callbacks": list(filter(None, callbacks))},
    )
    if ranks.rank() == 0:
        print(f"\n{result}")
        sys.exit(0 if result else DIFFERS)
