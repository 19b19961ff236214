"""Checks in the first step that a tensor plan preserves the model's result, since a wrong plan may not raise."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from dszero.distributed import ranks
from dszero.errors import ConfigError, StepError, some
from dszero.parallel import replay
from dszero.parallel.tensor import weights
from dszero.parallel.tensor.plan import TensorPlan
from dszero.parallel.tensor.styles import ATTENTION, COLUMN, ROW, SHARED
from dszero.state.params import model_parallel
from dszero.state.sharded_tensor import local
from dszero.state.view import ShardView
from dszero.utils.modules import can_be_called
from dszero.utils.patching import Changes, OwnHook, method_wrapped, replaced_item, reversible
from dszero.utils.valueless import Valueless


@contextmanager
def comparing_blocks(plan: TensorPlan, view: ShardView, pipeline_layers: Collection[nn.Module]) -> Iterator[None]:
    """Compares one block of each class, at its first call, against a run with all-gathered weights. A plan from
    Hugging Face is trusted for the library's own classes."""
    names = {block: name for name, block in plan.module.named_modules()}
    checked: set[type] = set()
    hosts = plan.dims.group("tp", on_host=True) if pipeline_layers else None

    def is_training() -> bool:
        return (view.in_step or view.in_micro_batch) and plan.module.training

    def compare(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        is_due = type(block) not in checked and is_training()
        if is_due and not any(map(model_parallel.is_gathered, block.parameters())):
            checked.add(type(block))
            args, kwargs = tree_map(lambda each: None if replay.is_cache(each) else each, (args, kwargs))
            require_same_result(block, functools.partial(forward, *args, **kwargs))
        return output

    @torch.compiler.disable
    def require_same_result(block: nn.Module, run: Callable[[], Any]) -> None:
        with torch.no_grad(), _evaluating(block):
            sharded = _trace(block, run, plan, parts=1)
            params = list(block.parameters())
            with _whole_layers(block, plan) if pipeline_layers else view.gathered([block], params, grads=False):
                unsharded = _trace(block, run, plan, parts=plan.dims.tp)
        pairs = zip(tree_leaves(sharded), tree_leaves(unsharded), strict=True)
        if any(ranks.all_gather_object(any(_differ(*pair) for pair in pairs if isinstance(pair[0], Tensor)), hosts)):
            raise ConfigError(
                f"parallel.tensor: {names[block] or 'the module'} gives another result when sharded. Between a column "
                "and a row layer, take the number of heads from the tensor, as in view(..., -1, head_size), and do not "
                "mix features. In tensor_plan(), declare a fused layer as ('column', N), or leave the block out."
            )

    def require_own_input(shared: nn.Module, args: Any) -> None:
        is_elsewhere = bool(args) and isinstance(args[0], Valueless)
        if shared not in heard and is_training() and not (is_elsewhere or torch.is_inference_mode_enabled()):
            heard.add(shared)
            own = args[0].detach().double().square().sum() if args and isinstance(args[0], Tensor) else None
            norms = ranks.all_gather_object(own if own is None else float(own), plan.dims.group("tp", on_host=True))
            if norms[0] and len(set(norms)) == 1:
                raise StepError(
                    f"tensor_plan(): {names[shared]} gets the same input on all ranks, so it is not between a column "
                    "and a row layer. Remove its 'shared'."
                )

    heard: set[nn.Module] = set()
    with ExitStack() as scope:
        for shared in (each for each, style in plan.styles.items() if style == SHARED and plan.is_the_users):
            scope.enter_context(shared.register_forward_pre_hook(OwnHook(require_own_input)))
        for block in _smallest_blocks(plan.module, plan):
            is_trusted = not plan.is_the_users and type(block).__module__.startswith("transformers.")
            if not is_trusted and not any(each in pipeline_layers for each in block.modules() if each is not block):
                scope.enter_context(method_wrapped(block, "forward", functools.partial(compare, block)))
        yield


@reversible
def _whole_layers(block: nn.Module, plan: TensorPlan) -> Changes:
    """All-gathers within the tensor-parallel group only, since a pipeline's other ranks are at other layers."""
    for layer in filter(plan.layers.__contains__, block.modules()):
        for name, param in list(layer.named_parameters(recurse=False)):
            yield replaced_item(layer._parameters, name, weights.whole(param))


def _trace(block: nn.Module, run: Callable[[], Any], plan: TensorPlan, parts: int) -> list[Any]:
    """Returns the output and this rank's shard of each row layer's input, since a residual can mask output errors."""
    seen: list[Tensor] = []
    own = plan.dims.rank % parts
    with ExitStack() as scope:
        for row in (each for each in block.modules() if plan.styles.get(each) == ROW):
            scope.enter_context(
                row.register_forward_pre_hook(lambda _, got: seen.extend(x.chunk(parts, -1)[own] for x in got))
            )
        return [run(), seen]


def _smallest_blocks(module: nn.Module, plan: TensorPlan) -> list[nn.Module]:
    """Returns the smallest callable submodules that contain both a column and a row layer."""
    inner = [block for child in module.children() for block in _smallest_blocks(child, plan)]
    covered = {each for block in inner for each in block.modules()}
    covered |= {each.out_proj for each in module.modules() if plan.styles.get(each) == ATTENTION}  # type: ignore[misc]
    styles = {plan.styles.get(each) for each in module.modules() if each not in covered}
    is_callable = can_be_called(module) and module is not plan.module
    return [*inner, module] if styles & {COLUMN, ROW} and is_callable and (inner or {COLUMN, ROW} <= styles) else inner


@contextmanager
def _evaluating(block: nn.Module) -> Iterator[None]:
    with ExitStack() as scope:
        for each in block.modules():
            scope.callback(functools.partial(setattr, each, "training", each.training))
            each.training = False
        yield


def _differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return True
    is_exact = first.dtype == torch.float32 and not torch.is_autocast_enabled(first.device.type)
    return bool((first.float() - second.float()).norm() > (5e-3 if is_exact else 5e-2) * second.float().norm())


def require_equal_copies(plan: TensorPlan) -> None:
    """Checks that replicated weights have equal reduced gradients, since each tensor-parallel rank steps its copy."""
    named = [
        (name, p.grad)
        for name, p in plan.module.named_parameters()
        if p.grad is not None and not model_parallel.is_sharded(p)
    ]
    if not named:
        return
    device = ranks.collective_device(named[0][1].device)
    group = plan.dims.group("tp")
    own = torch.stack([local(gradient).float().norm().to(device) for _, gradient in named])
    dist.all_reduce(extremes := torch.stack([own, -own]), dist.ReduceOp.MAX, group)
    differs = ranks.all_reduce_max((extremes.sum(0) > 1e-2 * extremes[0] + 1e-5 * own.norm()).tolist())
    if names := [name for (name, _), flag in zip(named, differs, strict=True) if flag]:
        raise ConfigError(
            f"parallel.tensor: tensor-parallel ranks got different gradients for {some(names)}. Declare a module "
            "between a column and a row layer as 'shared' in tensor_plan(), and let no step depend on the rank."
        )
