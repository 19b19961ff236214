"""DeepSpeed's `PipelineEngine` and its schedules, with the user's step as the forward pass.

This module imports DeepSpeed, so it is imported only once an engine starts.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe import p2p, schedule
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import Tensor

from dszero.parallel.pipeline.stage import Crossing, Stage


class StepPipelineEngine(PipelineEngine):
    """Upstream's instructions send a gradient for every floating-point tensor, fail where there is none, and reuse a
    buffer across types. These send a description first, whenever it has changed. It goes from host to host, so
    that reading it waits for no device."""

    # Lightning tells where a window ends, and when to step.
    is_gradient_accumulation_boundary = DeepSpeedEngine.is_gradient_accumulation_boundary
    step = DeepSpeedEngine.step

    def run(self, stage: Stage) -> float:
        """Returns the seconds spent in forward and backward passes."""
        self.enable_backward_allreduce = self.is_data_parallel or self.zero_optimization()
        self._stage, self._spans = stage, list[tuple[Any, Any]]()
        self._hosts = stage.plan.dims.group("pp", on_host=True)
        self._sent: bytes | None = None
        self._received: Any = None
        self._inputs: dict[int, Crossing] = {}
        self._outputs: dict[int, Crossing] = {}
        self._gradients: list[Tensor | None] = []
        plan = schedule.TrainSchedule if stage.training else schedule.InferenceSchedule
        try:
            self._exec_schedule(plan(stage.micro_batches, self.num_stages, self.stage_id))
        finally:
            del self._stage, self._inputs, self._outputs, self._gradients
        if self.device.type != "cuda":
            return sum(end - start for start, end in self._spans)
        self._spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in self._spans) / 1000

    def _timed(self, action: Callable[[], Any]) -> Any:
        start, result = self._now(), action()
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
        outputs, gradients, self._gradients = self._outputs.pop(buffer_id), self._gradients, []
        self._timed(lambda: self._stage.backward(outputs, None if self.is_last_stage() else gradients))

    def _send_activations(self, buffer_id: int) -> None:
        crossing = self._outputs[buffer_id] if self._stage.training else self._outputs.pop(buffer_id)
        forms = [(tuple(each.shape), each.dtype, each.requires_grad, each.is_cpu) for each in crossing.tensors]
        header = pickle.dumps((crossing.notes, forms))
        is_new, self._sent = header != self._sent, header
        self._tell([len(header) * is_new], self.next_stage)
        if is_new:
            self._tell(header, self.next_stage, torch.uint8)
        for tensor in crossing.tensors:
            self._send(tensor, self.next_stage)

    def _receive_activations(self, buffer_id: int) -> None:
        (length,) = self._hear(1, self.prev_stage)
        if length:
            self._received = pickle.loads(bytes(self._hear(length, self.prev_stage, torch.uint8)))
        notes, forms = self._received
        tensors = [
            self._receive(shape, dtype, self.prev_stage).to("cpu" if is_cpu else self.device).requires_grad_(trains)
            for shape, dtype, trains, is_cpu in forms
        ]
        self._inputs[buffer_id] = Crossing(tensors, notes)

    def _send_gradients(self, buffer_id: int) -> None:
        gradients = [tensor.grad for tensor in self._inputs.pop(buffer_id).tensors]
        self._tell([gradient is not None for gradient in gradients], self.prev_stage)
        for gradient in gradients:
            if gradient is not None:
                self._send(gradient, self.prev_stage)

    def _receive_gradients(self, buffer_id: int) -> None:
        tensors = self._outputs[buffer_id].tensors
        self._gradients = [
            self._receive(tensor.shape, tensor.dtype, self.next_stage).to(tensor.device) if exists else None
            for tensor, exists in zip(tensors, self._hear(len(tensors), self.next_stage), strict=True)
        ]

    def _send(self, tensor: Tensor, stage: int) -> None:
        if tensor.numel():
            p2p.send(tensor.detach().to(self.device).contiguous(), stage)

    def _receive(self, shape: Sequence[int], dtype: torch.dtype, stage: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.numel():
            p2p.recv(tensor, stage)
        return tensor

    def _tell(self, numbers: Sequence[int], stage: int, dtype: torch.dtype = torch.int64) -> None:
        if numbers:
            dist.send(torch.tensor(list(numbers), dtype=dtype, device="cpu"), group=self._hosts, group_dst=stage)

    def _hear(self, count: int, stage: int, dtype: torch.dtype = torch.int64) -> list[int]:
        numbers = torch.empty(count, dtype=dtype, device="cpu")
        if count:
            dist.recv(numbers, group=self._hosts, group_src=stage)
        return numbers.tolist()

    def _nothing(self, **_: Any) -> None:
        pass

    _INSTRUCTION_MAP: ClassVar = {
        schedule.ForwardPass: _forward,
        schedule.BackwardPass: _backward,
        schedule.SendActivation: _send_activations,
        schedule.RecvActivation: _receive_activations,
        schedule.SendGrad: _send_gradients,
        schedule.RecvGrad: _receive_gradients,
        schedule.LoadMicroBatch: _nothing,
        schedule.ReduceTiedGrads: _nothing,
        schedule.ReduceGrads: _nothing,
        schedule.OptimizerStep: _nothing,
    }
