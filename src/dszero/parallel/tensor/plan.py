"""Decides which layers to shard and along which dimension, from `tensor_plan()` or Hugging Face's `tp_plan`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from dszero.distributed.dims import ParallelDims
from dszero.errors import ConfigError, raise_problems, some
from dszero.state.params.record import shape_of
from dszero.state.spec import Placement, Replicate, Shard
from dszero.utils.modules import is_from_hugging_face, outermost
from dszero.utils.patching import has_own_forward

COLUMN = "column"
ROW = "row"
SHARED = "shared"
HEAD = "head"
"""Style of a column-parallel layer whose output is all-gathered."""
_OF_HUGGING_FACE = {"colwise": COLUMN, "rowwise": ROW, "replicated_with_grad_allreduce": SHARED}


@dataclass
class TensorPlan:
    module: nn.Module
    dims: ParallelDims
    styles: dict[nn.Module, str] = field(default_factory=dict)
    sections: dict[nn.Module, int] = field(default_factory=dict)
    is_the_users: bool = False

    @classmethod
    def of(cls, module: nn.Module, dims: ParallelDims) -> "TensorPlan":
        plan = cls(module, dims, is_the_users=hasattr(module, "tensor_plan"))
        if plan.is_the_users:
            raise_problems(plan._read_users(module.tensor_plan()))  # type: ignore[operator]
        else:
            for model in outermost(module, is_from_hugging_face):
                plan._read_hugging_faces(model)
        if not {COLUMN, ROW} <= set(plan.styles.values()):
            raise ConfigError(
                f"parallel.tensor={dims.tp} finds no pair of column and row layers in {type(module).__name__}. "
                "Name them in a method tensor_plan(), or remove the setting."
            )
        raise_problems(plan._problems())
        return plan

    def _read_users(self, entries: Any) -> Iterator[str]:
        if not isinstance(entries, Mapping):
            yield f"tensor_plan() returned {type(entries).__name__}. Return a dict from names of modules to styles."
            return
        for pattern, entry in entries.items():
            style, sections = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, 1)
            is_valid = style in (COLUMN, ROW, SHARED) and type(sections) is int and sections > 0
            found = [each for _, each in _matching(self.module, str(pattern))]
            if not is_valid or (sections > 1 and style != COLUMN):
                yield f"tensor_plan()[{pattern!r}]: {entry!r} is none of 'column', ('column', N), 'row' and 'shared'."
            elif not found:
                yield f"tensor_plan()[{pattern!r}] matches none of named_modules(). A * stands for one part."
            elif style != SHARED and not all(map(_is_plain_linear, found)):
                yield f"tensor_plan()[{pattern!r}]: only a plain nn.Linear can be a {style} layer."
            else:
                self.styles |= dict.fromkeys(found, str(style))
                self.sections |= dict.fromkeys(found, sections)

    def _read_hugging_faces(self, model: Any) -> None:
        """Reads `tp_plan`. An attention or MLP module is sharded only if the plan covers all of its weights."""
        named = {name: style for key, style in (model.tp_plan or {}).items() for name, _ in _matching(model, key)}
        for parent in dict.fromkeys(name.rpartition(".")[0] for name in named):
            block = model.get_submodule(parent)
            children = {name: child for name, child in block.named_children() if _has_weights(child)}
            styles = {
                child: _OF_HUGGING_FACE.get(named.get(f"{parent}.{name}", "")) for name, child in children.items()
            }
            fits = all(style == SHARED or (style and _is_plain_linear(child)) for child, style in styles.items())
            if fits and {COLUMN, ROW} <= set(styles.values()) and not _has_weights(block, recurse=False):
                self.styles |= {child: str(style) for child, style in styles.items()}
        head = model.get_output_embeddings()
        if head is not None and _is_plain_linear(head) and head.out_features % self.dims.tp == 0:
            uses = [param for _, param in self.module.named_parameters(remove_duplicate=False) if param is head.weight]
            self.styles |= {head: HEAD} if len(uses) == 1 else {}

    def _problems(self) -> Iterator[str]:
        size = self.dims.tp
        units: dict[str, int] = {}
        owners: dict[Tensor, set[Placement]] = {}
        for prefix, parent in self.module.named_modules():
            for name, child in parent.named_children():
                if self.styles.get(child) in (COLUMN, ROW):
                    shape = shape_of(child.weight)
                    unit = self.sections.get(child, 1) * getattr(parent, "head_dim", 1)
                    count, rest = divmod(shape[self.styles[child] == ROW], unit)
                    units[f"{prefix}.{name}".lstrip(".")] = 1 if rest else count
            for param in parent.parameters(recurse=False):
                owners.setdefault(param, set()).add(self.placement(parent, param))
        if uneven := [f"{name} ({count})" for name, count in units.items() if count % size]:
            names = some(uneven, 3)
            nearest = self.dims.nearest_size(size, lambda n: all(count % n == 0 for count in units.values()))
            yield f"parallel.tensor={size} does not divide the heads or features of {names}. Set it to {nearest}."
        if tied := [name for name, param in self.module.named_parameters() if len(owners[param]) > 1]:
            yield f"parallel.tensor: {some(tied)} is tied to a layer that is sharded otherwise. Leave both whole."

    def placement(self, layer: nn.Module, param: Tensor) -> Placement:
        style = self.styles.get(layer)
        if style in (COLUMN, HEAD):
            return Shard(0, self.sections.get(layer, 1))
        return Shard(1) if style == ROW and len(shape_of(param)) == 2 else Replicate()

    def placements(self) -> dict[Tensor, Placement]:
        return {p: self.placement(layer, p) for layer in self.module.modules() for p in layer.parameters(recurse=False)}

    @property
    def layers(self) -> list[nn.Module]:
        """The layers whose weights are sharded."""
        return [layer for layer, style in self.styles.items() if style != SHARED]


def _matching(module: nn.Module, pattern: str) -> list[tuple[str, nn.Module]]:
    expression = re.compile(re.escape(pattern).replace(r"\*", "[^.]+"))
    return [(name, each) for name, each in module.named_modules() if expression.fullmatch(name)]


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and "weight" in module._parameters and not has_own_forward(module)


def _has_weights(module: nn.Module, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None
