"""Starts DeepCompile on an engine, and keeps what it changes in torch to the life of that engine."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dispatch.python import no_python_dispatcher
from torch.fx import GraphModule

from dszero.parallel.compile import portable
from dszero.parallel.compile.passes import Pass
from dszero.utils.patching import replaced
from dszero.zero.native import load_op

Backend = Callable[[GraphModule, list[Any]], Any]
_NAME_IN_DEEPSPEED = {"inductor": "inductor", "aot_eager": "eager"}
_graph_numbers = itertools.count()


@contextmanager
def deepcompile(
    engine: Any, device: torch.device, name: str, phases: Sequence[list[Pass]], profiles: Callable[[], bool]
) -> Iterator[Backend]:
    """Yields the backend for `torch.compile`. `engine.launch_compile_passes(n)` starts phase n, in their order.

    `profiles` tells whether the present phase runs its graphs as it compiles them.
    """
    from deepspeed.compile import backend, util

    run_passes, found = backend.run_opt_passes, list[Backend]()

    def run_passes_safely(*args: Any, **kwargs: Any) -> None:
        with no_python_dispatcher():  # gloo deadlocks under it.
            run_passes(*args, **kwargs)

    mends: dict[str, Any] = {
        "run_opt_passes": run_passes_safely,
        "log_rank0": lambda *_, **__: None,
        # To see a backward's true inputs, upstream would compile every backward anew while any graph has had none.
        "patch_compiled_func": lambda: None,
        "register_backward_frame": lambda _: None,
        "pop_backward_input": lambda _: None if profiles() else (),
    }
    with ExitStack() as scope:
        scope.enter_context(_torch_restored())
        scope.enter_context(mock.patch.multiple(backend, **mends))
        scope.callback(_forget, backend, util)
        handle = load_op("DeepCompileBuilder", device) if device.type == "cuda" else portable.runtime()
        scope.enter_context(mock.patch.object(util, "dc_handle", handle))
        # The engine would compile the whole step. `disable` keeps its eager backend from tracing its own result.
        with replaced(engine.module, "compile", lambda backend, **_: found.append(backend)):
            engine.compile(_NAME_IN_DEEPSPEED[name], {"disable": True}, list(enumerate(phases)))
        engine._release_deepcompile_dynamo_config()  # It lets weights have dynamic shapes, on which guards then fail.
        util.pre_backward_hooks.clear()
        util.post_backward_hooks.clear()
        yield lambda graph, inputs: _compile(found[0], graph, inputs)


def _compile(backend: Backend, graph: GraphModule, inputs: list[Any]) -> Any:
    # Upstream tells graphs apart by their frame, which equal modules share, as does a recompilation.
    graph.meta["dynamo_compile_id"] = dataclasses.replace(
        graph.meta["dynamo_compile_id"], frame_id=next(_graph_numbers)
    )
    with ExitStack() as scope:
        for each in inputs:
            if isinstance(each, nn.Parameter) and not hasattr(each, "param_id"):  # It insists, even for a frozen one.
                vars(each)["param_id"] = -1
                scope.callback(vars(each).pop, "param_id")
        return backend(graph, inputs)


@contextmanager
def _torch_restored() -> Iterator[None]:
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables import builder
    from torch._inductor import config
    from torch._inductor.scheduler import Scheduler
    from torch._subclasses import FakeTensorMode

    patched_by_upstream = [
        (builder, "wrap_to_fake_tensor_and_record"),
        (GuardBuilder, "TENSOR_MATCH"),
        (FakeTensorMode, "from_tensor"),
        (Scheduler, "dead_node_elimination"),
    ]
    with ExitStack() as scope:
        for owner, name in patched_by_upstream:
            scope.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        scope.enter_context(mock.patch.object(Scheduler, "is_dc_patched", False, create=True))
        scope.callback(setattr, config, "size_asserts", config.size_asserts)
        # Both would move a reduction away from its gradient, and not alike on ranks whose shapes differ.
        for name in ("reorder_for_locality", "reorder_for_peak_memory"):
            scope.callback(setattr, config, name, getattr(config, name))
            setattr(config, name, False)
        yield


def _forget(backend: Any, util: Any) -> None:
    """These hold the weights, and graphs that call a runtime which is gone."""
    torch._dynamo.reset()
    for held in (backend.profiling_results, backend.param_manager, backend.graph_order_with_frame_id):
        held.clear()
    backend.next_passes = None
    backend.init_schedule([])
    util.pre_backward_hooks.clear()
    util.post_backward_hooks.clear()
