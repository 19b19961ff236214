"""Keeps as much optimizer state on the device as fits beside a step's peak memory."""

import warnings
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from dszero.config.memory import format_bytes
from dszero.state.host_copies import HostCopy, by_storage


class AdaptiveOffload:
    """Evicts state that does not fit during forward, and restores it as memory frees up in the last backward of a step.

    `floor` is the size of the weights and gradients. On CUDA, the peak is measured for each largest batch so far, until
    its accumulation window ends. The CPU has no memory statistics, so there `floor` is used as the peak.
    """

    def __init__(self, state: Callable[[], Iterable[Tensor]], budget: int, floor: int, device: torch.device) -> None:
        self.budget = budget
        self.peak = floor
        self.moved = self.kept = 0
        """The bytes of state that were on the host, and on the device, in the latest forward."""
        self.will_step = True
        self._state = state
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._offloaded: list[HostCopy] = []
        self._backward_rise = 0
        """Peak bytes that a backward allocates above the memory in use at its start."""
        self._at_start = self._resident = 0
        self._largest_batch = -1
        self._is_measuring = False

    def before_forward(self, batch_elements: int) -> None:
        if self._stream is not None and batch_elements > self._largest_batch:
            self._largest_batch = batch_elements
            self._is_measuring = True
        offloaded = {id(tensor) for copy in self._offloaded for tensor in copy.tensors}
        copies = [copy for copy in by_storage(self._state()) if id(copy.tensors[0]) not in offloaded]
        room = 0 if self._is_measuring else self.budget - self.peak
        self.kept = 0
        for copy in sorted(copies, key=lambda each: -each.nbytes):
            if self.kept + copy.nbytes <= room:
                self.kept += copy.nbytes
            else:
                copy.offload(self._buffer_for(copy), self._stream)
                self._offloaded.append(copy)
        self.moved = sum(copy.nbytes for copy in self._offloaded)
        if self._is_measuring:  # Resets only while measuring, since the user may read the peak statistics too.
            torch.cuda.reset_peak_memory_stats(self._device)

    def _buffer_for(self, copy: HostCopy) -> Tensor:
        if copy.storage not in self._buffers:
            pinned = self._stream is not None
            self._buffers[copy.storage] = torch.empty(copy.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return self._buffers[copy.storage]

    def before_backward(self, will_step: bool) -> None:
        self.will_step = will_step
        if self._stream is not None:
            self._at_start = torch.cuda.memory_allocated(self._device)
            self._resident = self.kept + self.moved - sum(copy.nbytes for copy in self._offloaded)
        if self._is_measuring:
            self.peak = max(self.peak, torch.cuda.max_memory_allocated(self._device) - self._resident)
            torch.cuda.reset_peak_memory_stats(self._device)

    def on_progress(self, share: float) -> None:
        """Restores state as the backward progresses. `share` is the fraction of gradients computed so far."""
        while self.will_step and self._offloaded and self._is_due(share, self._offloaded[-1].nbytes):
            self._offloaded.pop().reload(self._stream)

    def _is_due(self, share: float, nbytes: int) -> bool:
        if self._stream is None:
            return self.moved - sum(copy.nbytes for copy in self._offloaded) + nbytes <= share * self.moved
        return (
            not self._is_measuring
            and torch.cuda.memory_allocated(self._device) + self._backward_rise + nbytes <= self.budget
        )

    def after_backward(self) -> None:
        if self._is_measuring:
            self._backward_rise = max(
                self._backward_rise, torch.cuda.max_memory_allocated(self._device) - self._at_start
            )
            self._is_measuring = not self.will_step
        self.peak = max(self.peak, self._at_start - self._resident + self._backward_rise)
        if 0 < self.budget < self.peak:
            warnings.warn(  # Not an error, since the other ranks may be within the budget.
                f"offload.budget={format_bytes(self.budget)} cannot be met: with all state moved out, a step takes "
                f"{format_bytes(self.peak)}. Raise it, or use a smaller batch or activation checkpointing.",
                stacklevel=1,
            )

    def recall(self) -> None:
        """Moves all state back to the device, and makes the current stream wait for the copies."""
        while self._offloaded:
            self._offloaded.pop().reload(self._stream)
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
