"""Runs a stage's instructions for one batch, and sends activations and gradients between the stages."""

import pickle
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dszero.distributed import ranks
from dszero.parallel.pipeline.instructions import Pass, instructions
from dszero.parallel.pipeline.stage import Crossing, Stage

_SENDS_IN_FLIGHT = 2


class Executor:
    """DeepSpeed's own handlers send a gradient for every floating-point tensor, fail if there is none, and reuse one
    buffer across dtypes. These send a metadata header first, whenever it changes. The header goes over a CPU group, so
    reading it does not synchronize the device."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._dims = stage.plan.dims
        self.device = stage.device
        self._spans: list[tuple[Any, Any]] = []
        self._hosts = self._dims.group("pp", on_host=True)
        self._devices = self._dims.group("pp")
        self._headers: dict[int, bytes] = {}
        """The last one that each of this stage's chunks has sent."""
        self._received: dict[int, Any] = {}
        """The contents of the last one from each chunk that sends to this stage."""
        self._inputs: dict[Pass, Crossing] = {}
        self._outputs: dict[Pass, Crossing] = {}
        self._gradients: dict[Pass, list[Tensor | None]] = {}
        self._sends: deque[list[tuple[Any, Tensor]]] = deque()

    def run(self) -> float:
        """Runs the schedule, and returns the seconds spent in forward and backward passes."""
        handlers = {
            "run": (self._forward, self._backward),
            "send": (self._send_activations, self._send_gradients),
            "receive": (self._receive_activations, self._receive_gradients),
        }
        stage = self._stage
        programs = instructions(self._dims.pp, stage.plan.chunks // self._dims.pp, stage.micro_batches, stage.training)
        for kind, each in programs[self._dims.pp_rank]:
            if kind == "send":
                self._finish_sends(_SENDS_IN_FLIGHT - 1)
                self._sends.append([])
            handlers[kind][each.is_backward](each)
        self._finish_sends(0)
        if self.device.type != "cuda":
            return sum(end - start for start, end in self._spans)
        self._spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in self._spans) / 1000

    def _now(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _forward(self, own: Pass) -> None:
        stage = self._stage
        start = self._now()
        received = self._inputs.get(own) if stage.training else self._inputs.pop(own, None)
        self._outputs[own] = stage.forward(own.chunk, own.micro_batch, received)
        self._spans.append((start, self._now()))

    def _backward(self, own: Pass) -> None:
        start = self._now()
        self._stage.backward(self._outputs.pop(_forward_of(own)), self._gradients.pop(own, None))
        self._spans.append((start, self._now()))

    def _send_activations(self, own: Pass) -> None:
        crossing = self._outputs[own] if self._stage.training else self._outputs.pop(own)
        forms = [(tuple(each.shape), each.dtype, each.requires_grad, each.is_cpu) for each in crossing.tensors]
        header = pickle.dumps((crossing.notes, forms))
        is_new = header != self._headers.get(own.chunk)
        self._headers[own.chunk] = header
        self._send(_numbers([len(header) * is_new]), own, self._hosts)
        if is_new:
            self._send(_numbers(header, torch.uint8), own, self._hosts)
        for tensor in crossing.tensors:
            self._send(tensor.detach().to(self.device).contiguous(), own, self._devices)

    def _receive_activations(self, source: Pass) -> None:
        (length,) = self._receive_numbers(1, source)
        if length:
            self._received[source.chunk] = pickle.loads(bytes(self._receive_numbers(length, source, torch.uint8)))
        notes, forms = self._received[source.chunk]
        tensors = [
            self._receive_tensor(shape, dtype, source).to("cpu" if is_cpu else self.device).requires_grad_(trains)
            for shape, dtype, trains, is_cpu in forms
        ]
        self._inputs[source.next()] = Crossing(tensors, notes)

    def _send_gradients(self, own: Pass) -> None:
        gradients = [tensor.grad for tensor in self._inputs.pop(_forward_of(own)).tensors]
        self._send(_numbers([gradient is not None for gradient in gradients]), own, self._hosts)
        for gradient in gradients:
            if gradient is not None:
                self._send(gradient.to(self.device).contiguous(), own, self._devices)

    def _receive_gradients(self, source: Pass) -> None:
        tensors = self._outputs[_forward_of(source.next())].tensors
        self._gradients[source.next()] = [
            self._receive_tensor(tensor.shape, tensor.dtype, source).to(tensor.device) if exists else None
            for tensor, exists in zip(tensors, self._receive_numbers(len(tensors), source), strict=True)
        ]

    def _send(self, tensor: Tensor, own: Pass, group: dist.ProcessGroup) -> None:
        if tensor.numel():
            ranks.note_point_to_point(group)
            work = dist.isend(tensor, group=group, group_dst=own.next().chunk % self._dims.pp)
            self._sends[-1].append((work, tensor))

    def _finish_sends(self, left: int) -> None:
        while len(self._sends) > left:
            for work, _ in self._sends.popleft():
                work.wait()

    def _receive(self, tensor: Tensor, source: Pass, group: dist.ProcessGroup) -> Tensor:
        if tensor.numel():
            ranks.note_point_to_point(group)
            dist.recv(tensor, group=group, group_src=source.chunk % self._dims.pp)
        return tensor

    def _receive_tensor(self, shape: Sequence[int], dtype: torch.dtype, source: Pass) -> Tensor:
        return self._receive(torch.empty(shape, dtype=dtype, device=self.device), source, self._devices)

    def _receive_numbers(self, count: int, source: Pass, dtype: torch.dtype = torch.int64) -> list[int]:
        return self._receive(torch.empty(count, dtype=dtype, device="cpu"), source, self._hosts).tolist()


def _forward_of(backward: Pass) -> Pass:
    return backward._replace(is_backward=False)


def _numbers(values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(list(values), dtype=dtype, device="cpu")
