"""Records a step's layer calls, checks their order, and replays them on later stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dszero.errors import PipelineError
from dszero.parallel.pipeline.placeholder import Outline
from dszero.parallel.pipeline.plan import PipelinePlan


@dataclass
class Call:
    """Records the outputs of a layer call: its result, hooks and attributes. Later stages get placeholders for each."""

    name: str
    result: Outline | None = None
    hooked: list[tuple[str, Outline]] = field(default_factory=list)
    """What the forward hooks of the layer's submodules received. Hugging Face collects router logits this way."""
    attributes: list[tuple[str, str, Outline]] = field(default_factory=list)

    @contextmanager
    def noting_hooks(self, layer: nn.Module) -> Iterator[None]:
        with ExitStack() as scope:
            for name, part in layer.named_modules(prefix=self.name):
                if part._forward_hooks and part is not layer:

                    def note(_: nn.Module, args: Any, kwargs: Any, output: Any, name: str = name) -> None:
                        self.hooked.append((name, Outline.of((args, kwargs, output))))

                    scope.enter_context(part.register_forward_hook(note, with_kwargs=True))
            yield

    def replay(self, root: nn.Module, device: torch.device, known: dict[int, Tensor]) -> Any:
        for name, outline in self.hooked:
            part = root.get_submodule(name)
            (args, kwargs, output) = outline.fill(device, name)
            for key, hook in list(part._forward_hooks.items()):
                hook(part, args, *[kwargs] * (key in part._forward_hooks_with_kwargs), output)
        for name, attribute, outline in self.attributes:
            vars(root.get_submodule(name))[attribute] = outline.fill(device, f"{name}.{attribute}")
        assert self.result is not None
        return self.result.fill(device, self.name, known)


class Order:
    """Checks one forward's call order against the layer list. A layer may be skipped, or repeated consecutively."""

    def __init__(self, plan: PipelinePlan) -> None:
        self._plan = plan
        self._layer = -1
        self._called: list[nn.Module] = []
        """Modules of the current layer that have been called so far."""

    def enter(self, module: nn.Module) -> int:
        """Records a call of `module`, and returns the index of the layer that it belongs to."""
        plan = self._plan
        ahead = [index for index in plan.places[module] if index >= self._layer]
        if not ahead:
            raise PipelineError(
                f"The step calls {plan.names[module]} after {plan.names[self._called[-1]]}, which comes later in the "
                "pipeline. A step may call the model only once, and pipeline_layers() must be in the calls' order."
            )
        layer = ahead[1] if len(ahead) > 1 and ahead[0] == self._layer and module in self._called else ahead[0]
        if (skipped := plan.chunk_of(self._layer) + 1) < plan.chunk_of(layer):
            raise PipelineError(
                f"The step calls {plan.names[module]} before any layer of {self._described(skipped)}. "
                "pipeline_layers() must be in the order of the calls."
            )
        self._called = [*self._called, module] if layer == self._layer else [module]
        self._layer = layer
        return layer

    def require_end(self) -> None:
        if (missed := self._plan.chunk_of(self._layer) + 1) < self._plan.chunks:
            raise PipelineError(
                f"The step returned without calling any layer of {self._described(missed)}. "
                "In a pipeline, each step must call the model."
            )

    def refuse_other_path(self, module: nn.Module) -> NoReturn:
        raise PipelineError(
            f"The step reaches {self._plan.names[module]} by another path on stage {self._plan.dims.pp_rank} than on "
            "the stage before. Its branches may depend on the batch and on random numbers, but not on the rank."
        )

    def _described(self, chunk: int) -> str:
        plan = self._plan
        return f"{plan.name_of_chunk(chunk)}, such as {plan.names[plan.layers_of_chunk(chunk)[0][0]]}"
