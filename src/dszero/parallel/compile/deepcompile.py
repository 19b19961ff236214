"""A running engine whose graphs DeepCompile rewrites."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from dszero.distributed import ranks
from dszero.parallel.compile import passes, portable
from dszero.parallel.compile.backend import deepcompile
from dszero.parallel.compile.passes import Pass
from dszero.parallel.compile.reducer import EXECUTOR, Reducer
from dszero.parallel.compile.units import Unit
from dszero.state.gradients import gradients_aside, unfrozen
from dszero.utils.recycling import Recycler
from dszero.zero.engine import Engine
from dszero.zero.layouts.base import drop_attributes


class CompiledEngine(Engine):
    """Stages 1 and 2. Both use the runtime's stage-2 executor: inside a window, stage 1 just keeps `p.grad`."""

    may_tune = True
    """Whether passes may spend free memory on speed."""

    def __init__(
        self,
        module: nn.Module,
        params: Sequence[nn.Parameter],
        config: dict[str, Any],
        device: torch.device,
        fp32_gradients: bool,
    ) -> None:
        super().__init__(module, params, config, device, fp32_gradients)
        self._while_compiled = ExitStack()
        self._is_profiled = False
        self._sizes = [shard.master.numel() for shard in self.shards.values()]
        self._recycler = Recycler(sum(self._sizes), params[0].dtype, device)

    def compile(self, units: Sequence[Unit], backend: str, own_passes: Sequence[Pass]) -> None:
        from deepspeed.compile.util import get_deepcompile_handle

        phases = [[*phase, *map(passes.users_pass, own_passes)] for phase in self._phases()]
        with torch.inference_mode(False), gradients_aside(self.shards), unfrozen(self.shards):
            compiler = deepcompile(self.deepspeed, self.device, backend, phases, lambda: self._is_profiled)
            resolved = self._while_compiled.enter_context(compiler)
        self.runtime = get_deepcompile_handle()
        self.reducer = Reducer({param: self._id_of(param) for param in self.shards}, self.device)
        if isinstance(self.runtime, portable.Runtime):
            self.runtime.splits = {self._id_of(p): shard.split for p, shard in self.shards.items() if shard.split}
        self._launch(0)
        for unit in units:
            self._compile_unit(unit, resolved)
            self._while_compiled.callback(unit.uncompile)

    def _phases(self) -> list[list[Pass]]:
        return [[passes.Reduce(returns=True)]]

    def _id_of(self, param: Tensor) -> int:
        return vars(param)["param_id"]

    def _compile_unit(self, unit: Unit, backend: Any) -> None:
        unit.compile(backend)

    def _launch(self, phase: int) -> None:
        self.deepspeed.launch_compile_passes(phase)
        self._register_executor()

    def _register_executor(self) -> None:
        self.runtime.register_graph_z2(EXECUTOR, list(self.reducer.ids.values()))
        self._lend_buffers({})

    def stepping(self, batch: Any, training: bool) -> AbstractContextManager[None]:
        """The scope of the user's step. Every rank must enter it."""
        return nullcontext()

    @override
    def _note_arrival(self, param: Tensor) -> None:
        if Reducer.active is None:
            super()._note_arrival(param)
        else:
            Reducer.active.from_autograd(param)

    @override
    def _run_and_reduce(
        self, run: Callable[[], None], loss: Tensor | None, held: dict[Tensor, Tensor], scale: float | None, defer: bool
    ) -> tuple[dict[Tensor, Tensor], Collection[Tensor]]:
        if defer:
            self._record_arrivals(run)
            return {}, ()
        buffers = self._gradient_buffers()
        self.runtime.start_backward(True)
        used = self.reducer.run(run, loss)
        self._lend_buffers({})
        return {param: buffers[param] for param in used}, ()

    def _gradient_buffers(self) -> dict[Tensor, Tensor]:
        self._lend_buffers(buffers := dict(zip(self.shards, self._recycler.take().split(self._sizes), strict=True)))
        return buffers

    def _lend_buffers(self, buffers: dict[Tensor, Tensor]) -> None:
        none = torch.empty(0, device=self.device)
        for param, number in self.reducer.ids.items():
            split = self.shards[param].split
            assert split is not None
            self.runtime.update_param_grad_buffer(number, buffers.get(param, none), split.of(ranks.rank()).start)

    @override
    def stop(self, healthy: bool) -> None:
        params = list(self.shards)
        with self._while_compiled:
            super().stop(healthy)
        for param in params:
            drop_attributes(param, {"param_id"})
