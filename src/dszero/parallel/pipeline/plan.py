"""Assigns layers, weights and buffers to pipeline stages."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dszero.config.pipeline import stage_bounds
from dszero.distributed import ranks
from dszero.distributed.dims import ParallelDims
from dszero.parallel.pipeline.layers import Layer, layers_of, parameters_in
from dszero.state.params.record import is_on_stages, shape_of
from dszero.state.spec import OnRanks, Placement
from dszero_configs.schema import PipelineConfig


@dataclass(frozen=True)
class PipelinePlan:
    module: nn.Module
    dims: ParallelDims
    layers: list[Layer]
    bounds: list[int]
    """Index of each chunk's first layer, followed by the total number of layers. Chunks go to the stages in turn."""

    @classmethod
    def of(cls, module: nn.Module, config: PipelineConfig, dims: ParallelDims) -> "PipelinePlan":
        # Finding a decoder's layers needs a forward, which is impossible if an earlier run left the module in stages.
        layers = vars(module).get("_dszero_layers") if is_in_stages(module) else None
        layers = layers if layers and not hasattr(module, "pipeline_layers") else layers_of(module)
        return cls(module, dims, layers, stage_bounds(config, [_size([layer]) for layer in layers]))

    def renewed(self) -> "PipelinePlan":
        """Returns a plan with the same stage boundaries that includes any parameters added during the run."""
        layers = layers_of(self.module) if hasattr(self.module, "pipeline_layers") else self.layers
        vars(self.module)["_dszero_layers"] = layers
        return dataclasses.replace(self, layers=layers, bounds=[*self.bounds[:-1], len(layers)])

    @property
    def chunks(self) -> int:
        return len(self.bounds) - 1

    @property
    def own_chunks(self) -> range:
        return range(self.dims.pp_rank, self.chunks, self.dims.pp)

    def chunk_of(self, layer: int) -> int:
        return bisect.bisect_right(self.bounds, layer) - 1

    def chunk_of_module(self, module: nn.Module) -> int:
        """Returns the chunk of the last layer that is, has or lies in `module`."""
        parts = set(module.modules())
        found = [
            index
            for layer, indices in self.places.items()
            for index in indices
            if layer in parts or module in layer.modules()
        ]
        return self.chunk_of(max(found, default=0))

    def layers_of_chunk(self, chunk: int) -> list[Layer]:
        return self.layers[self.bounds[chunk] : self.bounds[chunk + 1]]

    def name_of_chunk(self, chunk: int) -> str:
        turn, stage = divmod(chunk, self.dims.pp)
        return f"stage {stage}" + f", chunk {turn}" * (self.chunks > self.dims.pp)

    def stages_of_parameters(self) -> dict[Tensor, list[int]]:
        stages: dict[Tensor, set[int]] = {}
        for index, layer in enumerate(self.layers):
            for param in parameters_in(layer):
                stages.setdefault(param, set()).add(self.chunk_of(index) % self.dims.pp)
        return {param: sorted(each) for param, each in stages.items()}

    def placements(self) -> dict[Tensor, Placement]:
        """Returns placements interleaved by stage, so a rank frees other stages' weights as it receives its own."""
        wanted = self.stages_of_parameters()
        by_stage = [[p for p, stages in wanted.items() if stages[0] == stage] for stage in range(self.dims.pp)]
        params = (param for row in itertools.zip_longest(*by_stage) for param in row if param is not None)
        return {param: OnRanks(tuple(wanted[param])) for param in params}

    @torch.no_grad()
    def share_buffers(self) -> None:
        """Broadcasts each layer's buffers from the stage that owns the layer."""
        done: set[Tensor] = set()
        for chunk in range(self.chunks):
            modules = [each for layer in self.layers_of_chunk(chunk) for each in layer if isinstance(each, nn.Module)]
            for buffer in (buffer for module in modules for buffer in module.buffers() if buffer not in done):
                done.add(buffer)
                value = buffer.to(ranks.collective_device(buffer.device)).contiguous()
                dist.broadcast(value, self.dims.rank_of_stage(chunk % self.dims.pp), self.dims.group("pp"))
                buffer.data.copy_(value)

    @functools.cached_property
    def names(self) -> dict[nn.Module | Tensor, str]:
        return {each: name for name, each in (*self.module.named_modules(), *self.module.named_parameters())}

    @functools.cached_property
    def places(self) -> dict[nn.Module, list[int]]:
        """Maps each module to the indices of the layers that list it."""
        places: dict[nn.Module, list[int]] = {}
        for index, layer in enumerate(self.layers):
            for module in (member for member in layer if isinstance(member, nn.Module)):
                places.setdefault(module, []).append(index)
        return places

    def describe(self) -> Iterator[str]:
        for chunk, (start, stop) in enumerate(itertools.pairwise(self.bounds)):
            layers = self.layers[start:stop]
            names = dict.fromkeys([self.names[layers[0][0]], self.names[layers[-1][-1]]])
            numbers = f"layer {start}" if stop == start + 1 else f"layers {start}-{stop - 1}"
            yield f"{self.name_of_chunk(chunk)}: {numbers} ({' to '.join(names)}), {_size(layers):,} parameters"


def is_in_stages(module: nn.Module) -> bool:
    return any(map(is_on_stages, module.parameters()))


def _size(layers: list[Layer]) -> int:
    return sum(shape_of(param).numel() for param in {param for layer in layers for param in parameters_in(layer)})
