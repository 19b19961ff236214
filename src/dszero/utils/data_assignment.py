"""Intercepts `x.data = y`, where `y` is a dszero wrapper tensor that has no storage of its own.

torch would give `x` the missing storage, and the next kernel would read from address 0. torch first asks the dispatcher
whether the two are compatible, so this module overrides that op, on a key that only tensor subclasses hit.
"""

import torch
from torch import Tensor

_OPERATION = torch.ops.aten._has_compatible_shallow_copy_type.default
_library = torch.library.Library("aten", "IMPL")


class WithoutStorage(Tensor):
    def before_becoming_data(self, target: Tensor) -> None:
        """Runs before `target.data = self`, and must either allocate a real storage or raise."""
        raise NotImplementedError


def _are_compatible(target: Tensor, value: Tensor) -> bool:
    if isinstance(value, WithoutStorage) and not isinstance(target, WithoutStorage):
        value.before_becoming_data(target)
    return _OPERATION.decompose(target, value)


_library.impl(_OPERATION, _are_compatible, "PythonTLSSnapshot")
