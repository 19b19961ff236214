"""A run whose module is compiled."""

import pkgutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from dszero.config.memory import format_bytes
from dszero.config.settings import Settings
from dszero.distributed.dims import ParallelDims
from dszero.errors import ConfigError
from dszero.parallel.compile import leaves, toolchain
from dszero.parallel.compile.deepcompile import CompiledEngine
from dszero.parallel.compile.deepcompile_stage3 import PartitionedCompiledEngine, tensors_in
from dszero.parallel.compile.passes import Pass
from dszero.parallel.compile.report import Compilations
from dszero.parallel.compile.units import Unit, as_units, compiled_by_user, modules_to_compile
from dszero.runner.runner import Run
from dszero.state.host_copies import optimizer_tensors
from dszero.state.view import ShardView
from dszero.zero import capacity
from dszero.zero.engine import Engine
from dszero.zero.offload.adaptive import AdaptiveOffload

_DEFAULT_BUDGET = 0.8


class CompiledRun(Run):
    """DeepCompile's passes are about gradients, so a run that only evaluates uses plain `torch.compile`."""

    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView, dims: ParallelDims) -> None:
        super().__init__(trainer, settings, view, dims)
        self._is_deep = settings.compile.method == "deepcompile" and self.training
        self._compilations = Compilations()
        self._announced: tuple[int, int | None] = 0, None

    @override
    def _wrap_modules(self) -> None:
        config = self.settings.compile
        # At stage 3 a graph serves one module's weights only, and prefetches within itself.
        gathers_in_graphs = self._is_deep and self._partitions_weights
        modules = modules_to_compile(self.module, whole=gathers_in_graphs)
        self._own_passes: list[Pass] = []
        self._raise(self._compile_problems(modules))
        self._units: list[Unit] = self._while_running.enter_context(as_units(modules, gathers_in_graphs))
        scope = leaves.calling if self._partitions_weights else lambda *_: nullcontext()
        for unit in self._units if not self._is_deep else ():
            unit.compile(config.backend, scope)
        super()._wrap_modules()

    def _compile_problems(self, modules: list[nn.Module]) -> Iterator[str]:
        config = self.settings.compile
        if not modules and not compiled_by_user(self.module):
            yield f"compile.method={config.method!r} compiles submodules with weights, and there are none. Remove it."
        if config.backend == "inductor":
            yield from toolchain.inductor_problems(self.device)
        if self._is_deep:
            yield from toolchain.deepcompile_problems(self.device, dist.get_backend())
        for each in config.passes:
            try:
                self._own_passes.append(pkgutil.resolve_name(each) if isinstance(each, str) else each)
            except (ImportError, AttributeError, ValueError) as error:
                yield f"compile.passes: cannot import {each!r} ({error}). Check the name."

    @override
    def _leaves(self) -> list[nn.Module]:
        return [] if self._is_deep else [*super()._leaves(), *(unit.module for unit in self._units)]

    @override
    def _training_problems(self) -> list[str]:
        problems = super()._training_problems()
        if self.settings.offload.optimizer == "adaptive":
            try:
                self._budget()
            except ConfigError as error:
                problems += error.problems
        return problems

    def _budget(self) -> tuple[int, int]:
        """The bytes that a rank may use, and those that its weights and gradients take of them."""
        held = self._footprint().held
        floor, given = held.weights + held.gradients, self.settings.offload.budget
        total = capacity.total_bytes(self.device) // (self.trainer.num_devices if self.device.type == "cpu" else 1)
        budget = int(_DEFAULT_BUDGET * total) if given is None else given
        setting, fix = f"offload.budget={format_bytes(budget)}", "shard over more ranks or at a higher stage."
        if budget > total:
            raise ConfigError(f"{setting} is more than the {format_bytes(total)} that a rank has. Lower it.")
        if 0 < budget < floor:
            raise ConfigError(
                f"{setting} cannot be met: a rank's weights and gradients take {format_bytes(floor)}. Raise it, or set "
                f"it to 0 to move all that can be moved, or {fix}"
            )
        if held.total > total:
            raise ConfigError(
                f"offload.optimizer='adaptive' steps on the device, where that takes {format_bytes(held.total)} of "
                f"{format_bytes(total)}. Use offload.optimizer='cpu', or {fix}"
            )
        return budget, floor

    @override
    def _new_engine(self, config: dict[str, Any], params: list[nn.Parameter], fp32_gradients: bool) -> Engine:
        if not self._is_deep:
            return super()._new_engine(config, params, fp32_gradients)
        kind, view = PartitionedCompiledEngine if self._partitions_weights else CompiledEngine, self.view
        engine = kind(self.module, params, config, self.device, fp32_gradients)
        if self.settings.offload.optimizer == "adaptive":
            engine.may_tune = False  # Those passes would spend the same memory on weights.
            view.adaptive = AdaptiveOffload(
                lambda: [*optimizer_tensors(view.optimizers), *view.masters.values()], *self._budget(), self.device
            )
        engine.compile(self._units, self.settings.compile.backend, self._own_passes)
        if view.adaptive:
            engine.reducer.on_progress = view.adaptive.on_progress
        return engine

    @override
    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine, training = self.view.engine, self.trainer.training
        if self.view.adaptive and training:
            self.view.adaptive.before_forward(sum(each.numel() for each in tensors_in(args[0])))
        with ExitStack() as scope:
            if isinstance(engine, CompiledEngine) and not self.is_whole:
                scope.enter_context(engine.stepping(args[0], training))
            scope.enter_context(self._counting(announce=not training))
            return super().step(step, *args, **kwargs)

    @override
    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with self._counting(announce=True):
            loss = super().backward(loss, optimizer, *args, **kwargs)
        if (adaptive := self.view.adaptive) and 0 < adaptive.budget < adaptive.peak:
            warnings.warn(  # Not an error, since the other ranks may be within it.
                f"offload.budget={format_bytes(adaptive.budget)} cannot be met: with all state moved out, a step takes "
                f"{format_bytes(adaptive.peak)}. Raise it, or use a smaller batch or activation checkpointing.",
                stacklevel=1,
            )
        return loss

    @contextmanager
    def _counting(self, announce: bool) -> Iterator[None]:
        with self._compilations.counting():
            yield
        if announce and self._announced != (news := (self._compilations.graphs, self._offload_state())):
            self._announced = news
            rank_zero_info("\ndszero:   ".join(self._describe()))

    def _offload_state(self) -> int | None:
        return self.view.adaptive.moved if self.view.adaptive else None

    @override
    def compile_report(self) -> dict[str, Any]:
        done, engine, adaptive = self._compilations, self.view.engine, self.view.adaptive
        report = {"graphs": done.graphs, "breaks": done.breaks.total(), "seconds": done.seconds}
        if isinstance(engine, CompiledEngine):
            report.update(reductions_inside=engine.reducer.inside, reductions_outside=engine.reducer.outside)
        if adaptive is not None:
            report.update(
                offload_moved=adaptive.moved,
                offload_kept=adaptive.kept,
                offload_peak=adaptive.peak,
                offload_budget=adaptive.budget,
            )
        return {**report, "causes": dict(done.breaks)}

    def _describe(self) -> Iterator[str]:
        report = self.compile_report()
        graphs, breaks = report["graphs"], report["breaks"]
        yield (
            f"dszero: compiled {graphs} graph{'s' * (graphs != 1)} with {breaks} break{'s' * (breaks != 1)} "
            f"in {report['seconds']:.1f} s"
        )
        yield from (f"break ({count}x): {cause}" for cause, count in report["causes"].items())
        if report.get("reductions_inside") or report.get("reductions_outside"):
            yield "{reductions_inside} gradients reduced inside graphs, {reductions_outside} outside".format(**report)
        if "offload_budget" in report:
            sizes = {name: format_bytes(size) for name, size in report.items() if name.startswith("offload_")}
            yield (
                "optimizer state: {offload_moved} moved, {offload_kept} kept, beside a peak of {offload_peak} in a "
                "budget of {offload_budget}"
            ).format(**sizes)
