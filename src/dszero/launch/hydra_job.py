"""Exposes what the launcher needs from the current Hydra job, if there is one."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dszero.errors import ConfigError
from dszero.utils.patching import replaced

_OF_THE_SWEEP = ("hydra/sweeper", "hydra/launcher", "hydra.sweeper", "hydra.launcher", "hydra.mode", "hydra.sweep.")


class HydraJob:
    def __init__(self, config: Any) -> None:
        self._config = config

    @classmethod
    def current(cls) -> "HydraJob | None":
        if "hydra" not in sys.modules:
            return None
        from hydra.core.hydra_config import HydraConfig

        # Tests that compose a config often set HydraConfig without running a job.
        config: Any = HydraConfig.get() if HydraConfig.initialized() else None
        return cls(config) if config and "output_dir" in config.runtime else None

    @property
    def folder(self) -> Path:
        return Path(self._config.runtime.output_dir)

    @property
    def started_in(self) -> str:
        return self._config.runtime.cwd

    @property
    def is_of_a_sweep(self) -> bool:
        return "num" in self._config.job and self._config.mode.name == "MULTIRUN"

    @property
    def overrides(self) -> list[str]:
        from omegaconf import OmegaConf

        return OmegaConf.to_container(self._config.overrides.task)  # type: ignore[return-value]

    def arguments_for(self, rank: int) -> list[str]:
        """Returns the command-line arguments that make `rank` run only this job, in this job's output folder."""
        from hydra._internal.utils import get_args_parser
        from omegaconf import OmegaConf

        config = self._config
        if self.is_of_a_sweep and not config.launcher._target_.endswith(".BasicLauncher"):
            raise ConfigError(
                f"hydra/launcher={config.runtime.choices.get('hydra/launcher')} runs jobs in workers, which cannot "
                "start further ranks. Use the basic launcher, or submitit with a task for each device."
            )
        given = get_args_parser().parse_known_intermixed_args()[0]
        words = [word for word in given.overrides if "=" not in word and not word.startswith("~")]  # A subcommand.
        names = ("config_path", "config_name", "config_dir")
        options = [f"--{name.replace('_', '-')}={getattr(given, name)}" for name in names if getattr(given, name)]
        of_hydra: Any = OmegaConf.to_container(config.overrides.hydra)
        kept = [each for each in of_hydra if not each.lstrip("+~").startswith(_OF_THE_SWEEP)]

        values = {"run.dir": str(self.folder), "output_subdir": None, "mode": "RUN"}
        if self.is_of_a_sweep:  # The job's config may refer to these.
            values |= {"job.num": config.job.num, "job.id": config.job.id, "sweep.subdir": config.sweep.subdir}
            values["sweep.dir"] = config.sweep.dir
        if log := OmegaConf.select(config, "job_logging.handlers.file.filename"):
            values["job_logging.handlers.file.filename"] = str(Path(log).with_stem(f"{Path(log).stem}_rank{rank}"))
        ours = [f"hydra.{key}={_literal(value)}" for key, value in values.items()]
        return [*options, *words, *self.overrides, *kept, *ours]

    def at_end(self, action: Callable[[BaseException | None], BaseException | None]) -> None:
        """Runs `action` at the job's end. It takes the job's error, if any, and returns the error to end with.

        This patches Hydra, which only takes callbacks from its config, and that is already fixed.
        """
        from hydra._internal.callbacks import Callbacks
        from hydra.core.utils import JobStatus

        original = Callbacks.on_job_end
        process = os.getpid()

        def on_job_end(callbacks: Any, config: Any, job_return: Any, **kwargs: Any) -> None:
            scope.close()
            failed = job_return.status == JobStatus.FAILED
            if os.getpid() == process and (error := action(job_return._return_value if failed else None)):
                job_return.status = JobStatus.FAILED
                job_return.return_value = error
            original(callbacks, config, job_return, **kwargs)

        scope = ExitStack()
        scope.enter_context(replaced(Callbacks, "on_job_end", on_job_end))


def _literal(value: object) -> str:
    """Formats a value in Hydra's override grammar, escaping text that would be read as an interpolation."""
    from hydra.core.override_parser.types import Quote, QuotedString

    if not isinstance(value, str):
        return "null" if value is None else str(value)
    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", value), Quote.single).with_quotes()
