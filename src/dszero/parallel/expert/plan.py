"""Finds the modules that contain experts, and assigns the experts to expert-parallel ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dszero.distributed.dims import ParallelDims
from dszero.errors import ConfigError, raise_problems, some
from dszero.state.params.record import shape_of
from dszero.state.spec import OnRanks, Placement, Shard
from dszero.utils.modules import derives_from, is_deepspeed_experts

_OF_TRANSFORMERS = ("num_experts", "has_gate", "is_transposed", "_apply_gate")
"""Attributes that transformers' `use_experts_implementation` adds to a class. All such classes share a signature."""


def is_stacked(module: nn.Module) -> bool:
    """Returns whether the module has Hugging Face experts, stacked along the first dimension of each weight."""
    return all(hasattr(module, name) for name in _OF_TRANSFORMERS)


def count_of(experts: Any) -> int:
    return len(experts.deepspeed_experts) if is_deepspeed_experts(experts) else experts.num_experts


def own_ep_size_problems(module: nn.Module) -> Iterator[str]:
    """Reports DeepSpeed `MoE` layers built with their own `ep_size`, which is unsupported under any settings."""
    layers = {name: each for name, each in module.named_modules() if derives_from(each, "deepspeed.moe.layer.MoE")}
    if sharded := {name: each.ep_size for name, each in layers.items() if each.ep_size != 1}:
        size = next(iter(sharded.values()))
        yield (
            f"{some(sharded)}: with ep_size={size}, one name stands for another expert on each rank, which no "
            f"checkpoint could hold. Build MoE without ep_size, and set parallel.expert={size}."
        )


@dataclass(frozen=True)
class ExpertPlan:
    module: nn.Module
    dims: ParallelDims
    layers: dict[nn.Module, str]
    """The modules that contain experts, mapped to their names."""

    @classmethod
    def of(cls, module: nn.Module, dims: ParallelDims, gathers_weights: bool = False) -> "ExpertPlan":
        raise_problems(own_ep_size_problems(module))
        layers = {each: name for name, each in module.named_modules() if is_deepspeed_experts(each) or is_stacked(each)}
        if not layers:
            raise ConfigError(
                f"parallel.expert={dims.ep} finds no experts in {type(module).__name__}. It takes DeepSpeed's MoE "
                "layer, and the Hugging Face models that take experts_implementation. Remove the setting."
            )
        plan = cls(module, dims, layers)
        problems = list(plan._problems())
        if gathers_weights and not plan.can_be_gathered:
            problems.append(f"parallel.expert={dims.ep}: DeepSpeed's MoE does not work at stage 3. Set stage=2.")
        raise_problems(problems)
        return plan

    @property
    def can_be_gathered(self) -> bool:
        """Whether ZeRO-3 can be used. It needs all ranks to run the same modules, which DeepSpeed's experts do not."""
        return not any(map(is_deepspeed_experts, self.layers))

    def placements(self) -> dict[Tensor, Placement]:
        return {param: placement for experts in self.layers for param, placement in self._placements_of(experts)}

    def _placements_of(self, experts: Any) -> Iterator[tuple[Tensor, Placement]]:
        count = count_of(experts)
        if is_deepspeed_experts(experts):
            for index, expert in enumerate(experts.deepspeed_experts):
                yield from ((param, OnRanks((index * self.dims.ep // count,))) for param in expert.parameters())
        else:  # A norm that all experts share stays replicated.
            yield from ((param, Shard(0)) for param in experts.parameters() if shape_of(param)[:-1][:1] == (count,))

    def _problems(self) -> Iterator[str]:
        size = self.dims.ep
        setting = f"parallel.expert={size}"
        counts = {name: count_of(each) for each, name in self.layers.items()}
        if uneven := [f"{name} ({count})" for name, count in counts.items() if count % size]:
            nearest = self.dims.nearest_size(size, lambda n: all(count % n == 0 for count in counts.values()))
            yield f"{setting} does not divide the experts of {some(uneven, 3)}. Set it to {nearest}."
            return
        owners: dict[Tensor, set[nn.Module]] = {}
        for owner in self.module.modules():
            for param in owner.parameters(recurse=False):
                owners.setdefault(param, set()).add(owner)
        wrapped = {getattr(each, "base_layer", None) for each in self.module.modules()}
        flawed: dict[str, list[str]] = {}
        for experts, name in self.layers.items():
            if flaw := self._flaw_of(experts, experts in wrapped, owners):
                flawed.setdefault(flaw, []).append(name.replace(".base_layer", ""))
        yield from (f"{setting} cannot divide {some(names, 3)}: {flaw}" for flaw, names in flawed.items())

    def _flaw_of(self, experts: Any, is_wrapped: bool, owners: dict[Tensor, set[nn.Module]]) -> str | None:
        placements = list(self._placements_of(experts))
        if is_wrapped or not placements or hasattr(experts, "parametrizations"):
            return "it has an adapter, or no plain weights. Name other layers only, as in peft's target_modules."
        if any(each in self.layers for each in experts.modules() if each is not experts):
            return "its experts have experts of their own, which not every rank would run. Use one level of them."
        if next(experts.buffers(), None) is not None:
            return "it has buffers, which only one rank would update. Use LayerNorm, or constants."
        if len(dict(placements)) < len(placements) or any(len(owners[param]) > 1 for param, _ in placements):
            return "it has a weight that is tied to another. Give each expert its own."
        if is_deepspeed_experts(experts) and len({_form(each) for each in experts.deepspeed_experts}) > 1:
            return "its experts differ in their weights' shapes. Make them alike."
        return None


def _form(expert: nn.Module) -> tuple[Any, ...]:
    return tuple(map(shape_of, expert.parameters()))
