"""Decides which layers to shard and along which dimension, from `tensor_plan()` or Hugging Face's `tp_plan`."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from dszero.distributed.dims import ParallelDims
from dszero.errors import ConfigError, raise_problems, some
from dszero.parallel.tensor import styles
from dszero.parallel.tensor.styles import ATTENTION, COLUMN, EXPERTS, KINDS, ROW, SHARED, VOCABULARY, layers_in
from dszero.state.params.record import shape_of
from dszero.state.spec import Placement, Shard
from dszero.utils.modules import is_from_hugging_face, outermost

_OF_HUGGING_FACE = {"colwise": COLUMN, "rowwise": ROW, "replicated_with_grad_allreduce": SHARED}
_OF_GPT2 = {"attn.c_attn": (COLUMN, 3), "attn.c_proj": (ROW, 1), "mlp.c_fc": (COLUMN, 1), "mlp.c_proj": (ROW, 1)}
_GROUPED_ALIGNMENT = 8
"""Grouped matrix products need rows of a multiple of 16 bytes."""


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
            raise_problems(list(plan._read_users(module.tensor_plan())))  # type: ignore[operator]
        else:
            for model in outermost(module, is_from_hugging_face):
                plan._read_hugging_faces(model)
        found = set(plan.styles.values())
        if not ({COLUMN, ROW} <= found or found & {ATTENTION, EXPERTS} or (plan.is_the_users and VOCABULARY in found)):
            raise ConfigError(
                f"parallel.tensor={dims.tp} finds no pair of column and row layers in {type(module).__name__}. "
                "Name them in a method tensor_plan(), or remove the setting."
            )
        raise_problems(plan._problems())
        return plan

    def _add(self, module: Any, style: str, sections: int = 1) -> None:
        self.styles |= dict.fromkeys(layers := layers_in(module, style), style)
        self.sections |= dict.fromkeys(layers, sections)
        if style == ATTENTION:
            self.styles[module.out_proj] = ROW

    def _read_users(self, entries: Any) -> Iterator[str]:
        if not isinstance(entries, Mapping):
            yield f"tensor_plan() returned {type(entries).__name__}. Return a dict from names of modules to styles."
            return
        for pattern, entry in entries.items():
            style, sections = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, 1)
            is_valid = style in (*KINDS, SHARED) and type(sections) is int and sections > 0
            found = [each for _, each in _matching(self.module, str(pattern))]
            if not is_valid or (sections > 1 and style != COLUMN):
                yield (
                    f"tensor_plan()[{pattern!r}]: {entry!r} is none of 'column', ('column', N), 'row', 'shared', "
                    "'attention' and 'vocabulary'."
                )
            elif not found:
                yield f"tensor_plan()[{pattern!r}] matches none of named_modules(). A * stands for one part."
            elif not all(layers_in(each, style) for each in found):
                hint = " Use 'attention'." * isinstance(found[0], nn.MultiheadAttention) * (style != ATTENTION)
                yield f"tensor_plan()[{pattern!r}]: only {KINDS[style]} can take the style {style!r}.{hint}"
            else:
                for each in found:
                    self._add(each, style, sections)

    def _read_hugging_faces(self, model: Any) -> None:
        """Reads `tp_plan`. An attention or MLP module is sharded only if the plan covers all of its weights."""
        entries: dict[str, Any] = {key: (_OF_HUGGING_FACE.get(each), 1) for key, each in (model.tp_plan or {}).items()}
        if model.config.model_type == "gpt2":
            prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
            entries = {f"{prefix}h.*.{key}": each for key, each in _OF_GPT2.items()}
        named = {name: entry for key, entry in entries.items() for name, _ in _matching(model, key)}
        for parent in dict.fromkeys(name.rpartition(".")[0] for name in named):
            block = model.get_submodule(parent)
            children = {name: child for name, child in block.named_children() if _has_weights(child)}
            own = {child: named.get(f"{parent}.{name}", (None, 1)) for name, child in children.items()}
            fits = all(style and layers_in(child, style) for child, (style, _) in own.items())
            fits = fits and not getattr(block, "activation_sparsity", 0)  # Gemma 3n ranks all features of a token.
            if fits and {COLUMN, ROW} <= {style for style, _ in own.values()} and not _has_weights(block, False):
                for child, entry in own.items():
                    self._add(child, *entry)
        wrapped = {getattr(each, "base_layer", None) for each in model.modules()}
        for each in model.modules() if self.dims.ep == 1 else ():
            if each not in wrapped and layers_in(each, EXPERTS) and self._count(each, EXPERTS) % self.dims.tp == 0:
                self._add(each, EXPERTS)
        for find in (model.get_input_embeddings, model.get_output_embeddings):
            with suppress(NotImplementedError):
                self._add_vocabulary(self._owners.get(getattr(find(), "weight", None), []))  # type: ignore[arg-type]

    def _add_vocabulary(self, tied: list[nn.Module]) -> None:
        """Shards all of the layers that share a weight, or none. A pipeline ties only whole weights."""
        others = {owner for layer in tied for param in layer.parameters() for owner in self._owners[param]} - set(tied)
        fits = all(layers_in(each, VOCABULARY) and self._count(each, VOCABULARY) % self.dims.tp == 0 for each in tied)
        for layer in tied if fits and not others and (len(tied) == 1 or self.dims.pp == 1) else ():
            self._add(layer, VOCABULARY)

    @functools.cached_property
    def _owners(self) -> dict[Tensor, list[nn.Module]]:
        owners: dict[Tensor, list[nn.Module]] = {}
        for layer in self.module.modules():
            for param in layer.parameters(recurse=False):
                owners.setdefault(param, []).append(layer)
        return owners

    def _count(self, layer: Any, style: str, head_size: int = 1) -> int:
        """Returns the number of heads, features or words that the ranks must divide among themselves."""
        name = styles.weight_name(style)
        placement = styles.placement(layer, name, style, self.sections.get(layer, 1))
        assert isinstance(placement, Shard)
        unit = {ATTENTION: getattr(layer, "head_dim", 1), EXPERTS: _GROUPED_ALIGNMENT, VOCABULARY: 1}
        count, rest = divmod(
            shape_of(layer._parameters[name])[placement.dim], placement.sections * unit.get(style, head_size)
        )
        return 1 if rest else count

    def _problems(self) -> Iterator[str]:
        size = self.dims.tp
        counts = {
            f"{prefix}.{name}".lstrip("."): self._count(layer, style, getattr(parent, "head_dim", 1))
            for prefix, parent in self.module.named_modules()
            for name, child in parent.named_children()
            if (style := self.styles.get(layer := getattr(child, "base_layer", child), SHARED)) != SHARED
            and name != "base_layer"
        }
        if uneven := [f"{name} ({count})" for name, count in counts.items() if count % size]:
            names = some(uneven, 3)
            nearest = self.dims.nearest_size(size, lambda n: all(count % n == 0 for count in counts.values()))
            yield f"parallel.tensor={size} does not divide the heads or features of {names}. Set it to {nearest}."
        placements = self.placements()
        differing = {param for param, placement in self._placements() if placement != placements[param]}
        if tied := [name for name, param in self.module.named_parameters() if param in differing]:
            yield f"parallel.tensor: {some(tied)} is tied to a layer that is sharded otherwise. Leave both whole."

    def _placements(self) -> Iterator[tuple[Tensor, Placement]]:
        for layer in self.module.modules():
            for name, param in layer.named_parameters(recurse=False):
                yield param, styles.placement(layer, name, self.styles.get(layer), self.sections.get(layer, 1))

    def placements(self) -> dict[Tensor, Placement]:
        return dict(self._placements())

    @property
    def layers(self) -> list[nn.Module]:
        """The layers whose weights are sharded."""
        return [layer for layer, style in self.styles.items() if style != SHARED]


def _matching(module: nn.Module, pattern: str) -> list[tuple[str, nn.Module]]:
    expression = re.compile(re.escape(pattern).replace(r"\*", "[^.]+"))
    return [(name, each) for name, each in module.named_modules() if expression.fullmatch(name)]


def _has_weights(module: nn.Module, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None
