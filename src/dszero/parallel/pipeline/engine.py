"""A running `PipelineEngine`."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from typing_extensions import override

from dszero.distributed.ranks import group_of
from dszero.parallel.pipeline.plan import Plan
from dszero.parallel.pipeline.stage import Stage
from dszero.state.gradients import gradients_aside, take_gradients
from dszero.state.params import pipeline_stage
from dszero.zero.engine import Engine
from dszero.zero.layouts import LAYOUT_OF_STAGE, Layout, PipelineLayout
from dszero.zero.optim.proxy import ProxyOptimizer


class StagedEngine(Engine):
    """The schedule only computes local gradients. Reducing and stepping happen when Lightning asks, as ever."""

    def __init__(
        self,
        plan: Plan,
        params: Sequence[nn.Parameter],
        config: dict[str, Any],
        device: torch.device,
        fp32_gradients: bool,
    ) -> None:
        self.plan = plan
        self._computed: dict[Tensor, Tensor] = {}
        plan.place_weights()
        plan.module.to(device)
        super().__init__(plan.module, params, config, device, fp32_gradients)

    @staticmethod
    @override
    def layout_class(config: dict[str, Any]) -> type[Layout]:
        return PipelineLayout

    @override
    def _initialize(self, deepspeed: Any, params: Sequence[nn.Parameter]) -> tuple[Any, Layout]:
        from dszero.parallel.pipeline.p2p import StepPipelineEngine

        dims, own = self.plan.dims, [param for param in params if pipeline_stage.home_of(param).is_owned]
        if params and not own:  # ZeRO refuses a stage with nothing to train.
            own = [nn.Parameter(torch.zeros(1, dtype=params[0].dtype, device=self.device))]
        self._twin = ProxyOptimizer(own) if own else None
        with (
            # DeepSpeed would make new groups for each engine, without the user's timeout.
            mock.patch.object(deepspeed.comm, "new_group", lambda ranks: group_of(ranks)),
            mock.patch.object(deepspeed, "PipelineEngine", StepPipelineEngine),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            # The user's step calls the layers, so to DeepSpeed a stage is one layer that holds its parameters.
            layers = [nn.ParameterList(own if stage == dims.pp_rank else []) for stage in range(dims.pp)]
            pipe = deepspeed.PipelineModule(layers, num_stages=dims.pp, partition_method="uniform")
            engine = deepspeed.initialize(model=pipe, optimizer=self._twin, config=self.config)[0]
        inner = LAYOUT_OF_STAGE[self.config["zero_optimization"]["stage"]](engine, own)
        return engine, PipelineLayout(engine, params, inner, dims)

    def run(self, stage: Stage) -> float:
        """Take one batch through the pipeline. Returns the seconds for which this stage computed."""
        with self._gradients_aside() if stage.training else contextlib.nullcontext(), stage.intercepting():
            seconds = self.deepspeed.run(stage)
            stage.conclude()
        return seconds

    @contextlib.contextmanager
    def _gradients_aside(self) -> Iterator[None]:
        """Lightning calls `zero_grad` after the step, by when a pipeline has done its backward passes."""
        self.require_no_stray_gradients()
        self._computed, self._arrivals = {}, {}
        with gradients_aside(self.shards):
            try:
                yield
            finally:
                self._computed, self._arrivals = take_gradients(self.shards), None

    def add_computed_gradients(self, factor: float) -> None:
        """Stands for the backward of the latest batch's loss."""
        computed, self._computed = self._computed, {}
        if factor != 1 and computed:
            torch._foreach_mul_(list(computed.values()), factor)
        for param, gradient in computed.items():
            param.grad = gradient if param.grad is None else param.grad.add_(gradient)
