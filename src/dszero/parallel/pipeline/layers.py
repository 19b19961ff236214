"""Finds a module's pipeline layers, in call order."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from dszero.errors import ConfigError, raise_problems, some
from dszero.utils.modules import decoder_blocks

Layer = list[nn.Module | nn.Parameter]
"""Modules and parameters that a stage boundary never separates."""


def layers_of(module: nn.Module) -> list[Layer]:
    listed = module.pipeline_layers() if hasattr(module, "pipeline_layers") else _guess(module)  # type: ignore[operator]
    if not isinstance(listed, list | tuple | Iterator | nn.Sequential | nn.ModuleList):
        raise ConfigError(f"pipeline_layers() returned {type(listed).__name__}. Return a list of submodules.")
    layers = [list(_members(entry)) for entry in listed]
    raise_problems(_problems(module, layers))
    return layers


def parameters_in(layer: Layer) -> list[nn.Parameter]:
    found = (member.parameters() if isinstance(member, nn.Module) else [member] for member in layer)
    return list(dict.fromkeys(param for params in found for param in params))


def _members(entry: Any) -> Iterator[Any]:
    if isinstance(entry, list | tuple | nn.ModuleList | nn.ParameterList):
        for each in entry:
            yield from _members(each)
    elif isinstance(entry, nn.ModuleDict | nn.ParameterDict):
        yield from _members(list(entry.values()))
    else:
        yield entry


def _problems(module: nn.Module, layers: list[Layer]) -> Iterator[str]:
    own = {id(part) for part in (*module.modules(), *module.parameters())} - {id(module)}
    if foreign := [type(member).__name__ for layer in layers for member in layer if id(member) not in own]:
        yield f"pipeline_layers() lists a {foreign[0]} that is no submodule or parameter of the module. Remove it."
        return
    for index, layer in enumerate(layers):
        if not any(isinstance(member, nn.Module) for member in layer):
            yield (
                f"Layer {index} of pipeline_layers() has no module to call. Put a parameter in an inner list, with "
                "the module beside which it is used."
            )
    covered = {param for layer in layers for param in parameters_in(layer)}
    if left_out := [name for name, param in module.named_parameters() if param not in covered]:
        yield f"No layer of the pipeline has {some(left_out)}. List the modules that own them in pipeline_layers()."


def _guess(module: nn.Module) -> list[Any]:
    """Infers the layers from the module's single `nn.Sequential` or Hugging Face decoder."""
    for child in module.modules():
        if isinstance(child, nn.Sequential) and set(child.parameters()) == set(module.parameters()):
            return list(child)
        if (blocks := decoder_blocks(child)) is not None:
            return _decoder_layers(child, blocks)
    raise ConfigError(
        f"A pipeline needs the layers of {type(module).__name__}, whose weights are not those of one nn.Sequential or "
        "one Hugging Face decoder. Add pipeline_layers(), which returns its submodules in the order of their calls."
    )


class _FirstBlock(BaseException):
    pass


def _decoder_layers(model: Any, blocks: nn.ModuleList) -> list[Any]:
    """Traces a forward to find what runs before the blocks. Registration order misleads, as with OPT's final norm."""
    rest = list(_beside(model, blocks))
    called: list[nn.Module] = []

    def stop(*_: Any) -> None:
        raise _FirstBlock

    with ExitStack() as scope:
        for part in rest:
            scope.enter_context(part.register_forward_pre_hook(lambda part, _: called.append(part)))
        for block in blocks:
            scope.enter_context(block.register_forward_pre_hook(stop))
        device = model.device
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []), suppress(_FirstBlock):
            tokens = torch.ones(1, 2, dtype=torch.long, device=device)
            model(input_ids=tokens, attention_mask=tokens)
    return [layer for layer in (list(dict.fromkeys(called)), *blocks, [p for p in rest if p not in called]) if layer]


def _beside(module: nn.Module, blocks: nn.ModuleList) -> Iterator[nn.Module]:
    """Yields the largest submodules that have weights and are outside the blocks."""
    for child in module.children():
        if child is not blocks and blocks in child.modules():
            yield from _beside(child, blocks)
        elif child is not blocks and next(child.parameters(), None) is not None:
            yield child
