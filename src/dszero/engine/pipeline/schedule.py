"""DeepSpeed's `PipelineEngine` and its schedules, with the user's step as the forward pass.

This module imports DeepSpeed, so it is imported only once an engine starts.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe import p2p, schedule
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import Tensor

from dszero.engine.pipeline.stage import Crossing, Stage


class StepPipelineEngine(PipelineEngine):
    """Upstream's instructions send a gradient for every floating-point tensor, fail where there is none, and reuse a
    buffer across types. These send a description first, whenever it has changed."""

    # Lightning tells where a window ends, and when to step.
    is_gradient_accumulation_boundary = DeepSpeedEngine.is_gradient_accumulation_boundary
    step = DeepSpeedEngine.step

    def run(self, stage: Stage) -> float:
        """Returns the seconds spent in forward and backward passes."""
        self.enable_backward_allreduce = self.is_data_parallel or self.zero_optimization()
        self._stage, self._spans = stage, list[tuple[Any, Any]]()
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
        self._send_numbers([len(header) * is_new], self.next_stage)
        if is_new:
            self._send(torch.frombuffer(bytearray(header), dtype=torch.uint8), self.next_stage)
        for tensor in crossing.tensors:
            self._send(tensor, self.next_stage)

    def _receive_activations(self, buffer_id: int) -> None:
        (length,) = self._receive_numbers(1, self.prev_stage)
        if length:
            self._received = pickle.loads(self._receive([length], torch.uint8, self.prev_stage).cpu().numpy().tobytes())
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
            p2p.send(tensor.detach().to(self.device).contiguous(), stage)

    def _receive(self, shape: Sequence[int], dtype: torch.dtype, stage: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.numel():
            p2p.recv(tensor, stage)
        return tensor

    def _send_numbers(self, numbers: Sequence[int], stage: int) -> None:
        self._send(torch.tensor(numbers, dtype=torch.int64), stage)

    def _receive_numbers(self, count: int, stage: int) -> list[int]:
        return self._receive([count], torch.int64, stage).tolist()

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
