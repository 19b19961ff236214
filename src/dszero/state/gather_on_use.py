"""Runs any torch op on a tensor of which this rank holds a shard: all-gather, compute, and write edits back."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dszero.distributed import order
from dszero.errors import ShardError
from dszero.utils.data_assignment import WithoutStorage

_ADVICE = (
    "An op on a sharded tensor all-gathers it, so every rank must run it. For one rank's own work, let every rank "
    "enter `with dszero.gathered(module):` around it, with grads=True for gradients."
)
_Step = tuple[Any, Sequence[Any], dict[str, Any], int | None]
"""A view op, its arguments after the tensor, and which of its outputs to take."""


class GatheredOnUse(WithoutStorage):
    """A tensor that is all-gathered for each op that needs its values. Every rank must run that op."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    refusal: ClassVar[Callable[[], None] | None] = None
    """Raises if the ranks cannot communicate now."""
    weight_number: int | None = None
    """Identifies the weight on all ranks, if the user's code has taken this tensor from one."""

    @property
    def base(self) -> "GatheredOnUse":
        return self

    def meet(self, operation: str) -> None:
        """Returns once every rank has come to use this tensor, and raises if one will not."""
        if GatheredOnUse.refusal:
            GatheredOnUse.refusal()
        if not order.can_meet():
            raise ShardError(
                f"`{operation}` needs a whole tensor, and this rank holds a shard of it. Do that in a hook, such as "
                "on_train_end. Outside a run, call trainer.save_checkpoint(path) on every rank, or for weights let "
                "every rank enter `with dszero.gathered(module):`."
            )
        what = "tensor" if self.weight_number is None else "weight"
        description = f"uses a sharded {what} of shape {tuple(self.shape)}"
        order.meet(order.CollectiveOp(description, _ADVICE, self.weight_number or 0))

    def all_gather(self, operation: str) -> Tensor:
        """Returns the values of `base`, once every rank has asked for them."""
        raise NotImplementedError

    def write_back(self, whole: Tensor) -> None:
        raise NotImplementedError

    def within(self, whole: Tensor) -> Tensor:
        """Returns this tensor as a view of `whole`, the values of `base`."""
        return whole

    def read(self, operation: str) -> Tensor:
        with torch.no_grad():
            return self.within(self.base.all_gather(operation).to(self.device))

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read("numpy").cpu().numpy(force=force)
        array.flags.writeable = False  # An edit would not reach the shards.
        return array

    def storage(self) -> Any:
        raise ShardError("A sharded tensor has no storage of its own. Use a copy, or enter `dszero.gathered`.")

    def tolist(self) -> Any:
        return self.read("tolist").tolist()

    def __format__(self, spec: str) -> str:
        return format(self.read("format"), spec) if spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read("pickle").__reduce_ex__(protocol)

    def take_storage(self) -> Tensor:
        """Gives this tensor the storage of an all-gathered copy, and returns that copy."""
        value = self.read("x.data = y")
        with torch._C._DisableTorchDispatch():
            self.set_(value)  # type: ignore[call-overload]
        return value


class View(GatheredOnUse):
    """A slice, transpose or reshape of a sharded tensor. It holds no values, so it sees each later edit."""

    _source: GatheredOnUse
    _step: _Step

    @staticmethod
    def __new__(cls: type["View"], source: GatheredOnUse, step: _Step, form: Tensor) -> "View":
        with torch.inference_mode(False):  # torch cannot make an inference tensor a view of an ordinary one.
            self = Tensor._make_wrapper_subclass(
                cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=source.device
            )
        self._source = source
        self._step = step
        return self

    @property
    def base(self) -> GatheredOnUse:
        return self._source.base

    def within(self, whole: Tensor) -> Tensor:
        func, args, kwargs, index = self._step
        result = func(self._source.within(whole), *args, **kwargs)
        return result if index is None else result[index]

    def before_becoming_data(self, target: Tensor) -> None:
        raise ShardError("`x.data = y` cannot make x a view of a sharded tensor. Assign y.clone().")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a view of shape {tuple(self.shape)} of {self.base!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Dispatches an op that has a `GatheredOnUse` among its arguments."""
    name = func.overloadpacket.__name__
    if is_foreach(func):  # Its plain kernel is a loop, so only one tensor is whole at a time.
        return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # Such as `reshape`, which may copy. It arrives whole under inference mode.
    if func.is_view and isinstance(args[0], GatheredOnUse):
        return _views(func, args[0], args[1:], kwargs)
    written = _written(func, args, kwargs)
    if written and torch.Tag.inplace_view in func.tags:
        raise ShardError(f"`{name}` would change the shape or the storage of a sharded tensor. Run it on a clone.")

    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    plain = [each for each in operands if not isinstance(each, GatheredOnUse) and each.ndim and not each.is_meta]
    bases = {id(each.base): each.base for each in operands if isinstance(each, GatheredOnUse)}
    wholes = {key: base.all_gather(name).to((plain or [base])[0].device) for key, base in bases.items()}
    originals: dict[int, Tensor] = {}

    def whole(operand: GatheredOnUse) -> Tensor:
        value = operand.within(wholes[id(operand.base)])
        originals[id(value)] = operand
        return value

    given, options = tree_map_only(GatheredOnUse, whole, (args, kwargs))
    result = func(*given, **options)
    for work in tree_leaves(result) if func.namespace == "c10d" else ():
        if isinstance(work, torch.ScriptObject):
            work.wait()  # type: ignore[attr-defined]
    for key, base in {id(each.base): each.base for each in written}.items():
        base.write_back(wholes[key])
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result) if written else result


def is_foreach(func: Any) -> bool:
    return func.__name__.startswith("_foreach_")


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[GatheredOnUse]:
    """Returns the sharded arguments that the op edits. The schemas of collectives do not say."""
    schema = func._schema.arguments
    values = {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs
    edited = [
        values.get(each.name)
        for each in schema
        if func.namespace == "c10d" or (each.alias_info is not None and each.alias_info.is_write)
    ]
    return [leaf for leaf in tree_leaves(edited) if isinstance(leaf, GatheredOnUse)]


def _views(func: Any, source: GatheredOnUse, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base = source.base
    form = func(source.within(torch.empty(base.shape, dtype=base.dtype, device="meta")), *args, **kwargs)
    if isinstance(form, Tensor):
        return View(source, (func, args, kwargs, None), form)
    return [View(source, (func, args, kwargs, index), each) for index, each in enumerate(form)]
