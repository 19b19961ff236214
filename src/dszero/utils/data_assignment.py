"""Checks `x.data = y`, where `y` is one of our tensors that have no storage of their own.

torch would take over the missing storage, and the next kernel would read from address 0. It asks the dispatcher first
whether the two are compatible. Only tensor subclasses pass the key at which this module listens.
"""

import torch
from torch import Tensor

_OPERATION = torch.ops.aten._has_compatible_shallow_copy_type.default
_library = torch.library.Library("aten", "IMPL")


class WithoutStorage(Tensor):
    def before_becoming_data(self) -> None:
        """Get a storage, or raise."""
        raise NotImplementedError


def _are_compatible(target: Tensor, value: Tensor) -> bool:
    if isinstance(value, WithoutStorage) and not isinstance(target, WithoutStorage):
        value.before_becoming_data()
    return _OPERATION.decompose(target, value)


_library.impl(_OPERATION, _are_compatible, "PythonTLSSnapshot")
