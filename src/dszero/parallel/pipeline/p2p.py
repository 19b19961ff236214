"""Runs DeepSpeed's 1F1B instructions for one batch. Importing this module imports DeepSpeed."""

import itertools
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.pipe import p2p, schedule
from torch import Tensor

from dszero.distributed import ranks
from dszero.parallel.pipeline.stage import Crossing, Stage


class Instructions:
    """Handles the schedule's instructions. DeepSpeed's handlers send a gradient for every floating-point tensor, fail
    if there is none, and reuse one buffer across dtypes. These send a metadata header first, whenever it changes. The
    header goes over a CPU group, so reading it does not synchronize the device."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._dims = stage.plan.dims
        self.device = stage.device
        self.prev_stage = self._dims.pp_rank - 1
        self.next_stage = self._dims.pp_rank + 1
        self._spans: list[tuple[Any, Any]] = []
        self._hosts = self._dims.group("pp", on_host=True)
        self._sent: bytes | None = None
        self._received: Any = None
        self._inputs: dict[int, Crossing] = {}
        self._outputs: dict[int, Crossing] = {}
        self._gradients: list[Tensor | None] = []

    def run(self) -> float:
        """Runs the schedule, and returns the seconds spent in forward and backward passes."""
        handlers = {
            schedule.ForwardPass: self._forward,
            schedule.BackwardPass: self._backward,
            schedule.SendActivation: self._send_activations,
            schedule.RecvActivation: self._receive_activations,
            schedule.SendGrad: self._send_gradients,
            schedule.RecvGrad: self._receive_gradients,
        }  # The other instructions load batches, reduce and step, which is up to the training loop.
        kind = schedule.TrainSchedule if self._stage.training else schedule.InferenceSchedule
        for instruction in itertools.chain.from_iterable(
            kind(self._stage.micro_batches, self._dims.pp, self._dims.pp_rank)
        ):
            if handler := handlers.get(type(instruction)):
                handler(instruction.buffer_id)
        if self.device.type != "cuda":
            return sum(end - start for start, end in self._spans)
        self._spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in self._spans) / 1000

    def _timed(self, action: Callable[[], Any]) -> Any:
        start = self._now()
        result = action()
        self._spans.append((start, self._now()))
        return result

    def _now(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _forward(self, buffer_id: int) -> None:
        received = self._inputs.get(buffer_id) if self._stage.training else self._inputs.pop(buffer_id, None)
        self._outputs[buffer_id] = self._timed(lambda: self._stage.forward(received))

    def _backward(self, buffer_id: int) -> None:
        outputs = self._outputs.pop(buffer_id)
        gradients = self._gradients
        self._gradients = []
        self._timed(lambda: self._stage.backward(outputs, None if self._dims.is_last_stage else gradients))

    def _send_activations(self, buffer_id: int) -> None:
        crossing = self._outputs[buffer_id] if self._stage.training else self._outputs.pop(buffer_id)
        forms = [(tuple(each.shape), each.dtype, each.requires_grad, each.is_cpu) for each in crossing.tensors]
        header = pickle.dumps((crossing.notes, forms))
        is_new = header != self._sent
        self._sent = header
        self._send_numbers([len(header) * is_new], self.next_stage)
        if is_new:
            self._send_numbers(header, self.next_stage, torch.uint8)
        for tensor in crossing.tensors:
            self._send(tensor, self.next_stage)

    def _receive_activations(self, buffer_id: int) -> None:
        (length,) = self._receive_numbers(1, self.prev_stage)
        if length:
            self._received = pickle.loads(bytes(self._receive_numbers(length, self.prev_stage, torch.uint8)))
        notes, forms = self._received
        tensors = [
            self._receive(shape, dtype, self.prev_stage).to("cpu" if is_cpu else self.device).requires_grad_(trains)
            for shape, dtype, trains, is_cpu in forms
        ]
        self._inputs[buffer_id] = Crossing(tensors, notes)

    def _send_gradients(self, buffer_id: int) -> None:
        gradients = [tensor.grad for tensor in self._inputs.pop(buffer_id).tensors]
        self._send_numbers([gradient is not None for gradient in gradients], self.prev_stage)
        for gradient in gradients:
            if gradient is not None:
                self._send(gradient, self.prev_stage)

    def _receive_gradients(self, buffer_id: int) -> None:
        tensors = self._outputs[buffer_id].tensors
        self._gradients = [
            self._receive(tensor.shape, tensor.dtype, self.next_stage).to(tensor.device) if exists else None
            for tensor, exists in zip(tensors, self._receive_numbers(len(tensors), self.next_stage), strict=True)
        ]

    def _send(self, tensor: Tensor, stage: int) -> None:
        if tensor.numel():
            ranks.note_point_to_point(None)
            p2p.send(tensor.detach().to(self.device).contiguous(), stage)

    def _receive(self, shape: Sequence[int], dtype: torch.dtype, stage: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.numel():
            ranks.note_point_to_point(None)
            p2p.recv(tensor, stage)
        return tensor

    def _send_numbers(self, numbers: Sequence[int], stage: int, dtype: torch.dtype = torch.int64) -> None:
        if numbers:
            ranks.note_point_to_point(self._hosts)
            dist.send(torch.tensor(list(numbers), dtype=dtype, device="cpu"), group=self._hosts, group_dst=stage)

    def _receive_numbers(self, count: int, stage: int, dtype: torch.dtype = torch.int64) -> list[int]:
        numbers = torch.empty(count, dtype=dtype, device="cpu")
        if count:
            ranks.note_point_to_point(self._hosts)
            dist.recv(numbers, group=self._hosts, group_src=stage)
        return numbers.tolist()
