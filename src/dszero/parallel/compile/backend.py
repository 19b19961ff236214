"""Starts DeepCompile on an engine, and undoes its patches to torch when the engine stops."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from dszero.parallel.compile import portable
from dszero.parallel.compile.passes import Pass
from dszero.utils.patching import replaced
from dszero.zero.native import load_op
from dszero.zero.patches import deepcompile as patches

Backend = Callable[[GraphModule, list[Any]], Any]
_NAME_IN_DEEPSPEED = {"inductor": "inductor", "aot_eager": "eager"}
_graph_numbers = itertools.count()


@contextmanager
def deepcompile(
    engine: Any, device: torch.device, name: str, phases: Sequence[list[Pass]], profiles: Callable[[], bool]
) -> Iterator[Backend]:
    """Yields the backend for `torch.compile`. `engine.launch_compile_passes(n)` starts `phases[n]`; call it in order.

    `profiles` returns whether the current phase profiles (runs) its graphs while compiling them.
    """
    from deepspeed.compile import util

    found: list[Backend] = []
    with ExitStack() as scope:
        scope.enter_context(patches.torch_restored())
        scope.enter_context(patches.rank_local_compilation(profiles))
        handle = load_op("DeepCompileBuilder", device) if device.type == "cuda" else portable.runtime()
        scope.enter_context(patches.own_runtime(handle))
        # Take only the backend, not a compiled whole step. `disable` stops the eager backend re-tracing its output.
        with replaced(engine.module, "compile", lambda backend, **_: found.append(backend)):
            engine.compile(_NAME_IN_DEEPSPEED[name], {"disable": True}, list(enumerate(phases)))
        engine._release_deepcompile_dynamo_config()  # That config allows dynamic weight shapes, which then fail guards.
        util.pre_backward_hooks.clear()
        util.post_backward_hooks.clear()
        yield lambda graph, inputs: _compile(found[0], graph, inputs)


def _compile(backend: Backend, graph: GraphModule, inputs: list[Any]) -> Any:
    # DeepSpeed identifies graphs by frame id, which identical modules and recompilations share.
    graph.meta["dynamo_compile_id"] = dataclasses.replace(
        graph.meta["dynamo_compile_id"], frame_id=next(_graph_numbers)
    )
    with ExitStack() as scope:
        for each in inputs:
            if isinstance(each, nn.Parameter) and not hasattr(each, "param_id"):  # Required even if it is frozen.
                vars(each)["param_id"] = -1
                scope.callback(vars(each).pop, "param_id")
        return backend(graph, inputs)
