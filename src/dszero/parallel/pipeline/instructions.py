"""Orders a stage's passes as DeepSpeed's 1F1B or torch's interleaved schedule does, and its transfers among them."""

import functools
import itertools
from collections import deque
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple


class Pass(NamedTuple):
    chunk: int
    """Chunk `c` of the model is on stage `c % stages`."""
    micro_batch: int
    is_backward: bool

    def next(self) -> "Pass":
        """Returns the pass that takes this one's result, if that chunk exists."""
        return self._replace(chunk=self.chunk + (-1 if self.is_backward else 1))


Instruction = tuple[Literal["run", "send", "receive"], Pass]
"""A transfer names the pass whose result it carries."""


@functools.lru_cache(maxsize=16)
def instructions(stages: int, chunks: int, micro_batches: int, training: bool) -> list[list[Instruction]]:
    """Returns those of each stage. All follow one global order of transfers, since NCCL matches them by order alone."""
    orders = _interleaved(stages, chunks, micro_batches) if chunks > 1 else _one_chunk_each(stages, micro_batches)
    orders = [[each for each in order if training or not each.is_backward] for order in orders]
    ends = finish_times(orders)
    sent = [each for each in ends if 0 <= each.next().chunk < stages * chunks]
    turn = {each: index for index, each in enumerate(sorted(sent, key=ends.__getitem__))}
    needs = {each.next(): index for each, index in turn.items()}
    programs: list[list[Instruction]] = [[] for _ in orders]
    for stage, (order, program) in enumerate(zip(orders, programs, strict=True)):
        incoming = deque(each for each in turn if each.next().chunk % stages == stage)
        for each in order:
            while incoming and turn[incoming[0]] <= needs.get(each, -1):
                program.append(("receive", incoming.popleft()))
            program.append(("run", each))
            while incoming and turn[incoming[0]] < turn.get(each, -1):
                program.append(("receive", incoming.popleft()))
            if each in turn:
                program.append(("send", each))
    return programs


def finish_times(orders: list[list[Pass]]) -> dict[Pass, int]:
    """Simulates the stages' orders, with a backward twice as long as a forward."""
    every = set(itertools.chain(*orders))
    sources = {each.next(): each for each in every}
    ends: dict[Pass, int] = {}
    queues = list(map(deque, orders))
    clocks = [0] * len(orders)
    for _ in every:
        for stage, queue in enumerate(queues):
            while queue and (queue[0] not in sources or sources[queue[0]] in ends):
                each = queue.popleft()
                ready = ends[sources[each]] if each in sources else 0
                ends[each] = clocks[stage] = max(clocks[stage], ready) + 1 + each.is_backward
    assert len(ends) == len(every), "The schedule has a cycle."
    return ends


def _one_chunk_each(stages: int, micro_batches: int) -> list[list[Pass]]:
    from deepspeed.runtime.pipe import schedule

    def order(stage: int) -> list[Pass]:
        counts = {schedule.ForwardPass: itertools.count(), schedule.BackwardPass: itertools.count()}
        kinds = map(type, itertools.chain.from_iterable(schedule.TrainSchedule(micro_batches, stages, stage)))
        return [Pass(stage, next(counts[kind]), kind is schedule.BackwardPass) for kind in kinds if kind in counts]

    return [order(stage) for stage in range(stages)]


def _interleaved(stages: int, chunks: int, micro_batches: int) -> list[list[Pass]]:
    from torch.distributed.pipelining import schedules

    # torch's runtime would need a module for each chunk, so only its order is used.
    stand_in: Any = SimpleNamespace(group_size=stages, group_rank=0, num_stages=stages * chunks)
    orders = schedules.ScheduleInterleaved1F1B([stand_in] * chunks, micro_batches).pipeline_order.values()
    return [
        [
            Pass(action.stage_index, action.microbatch_index or 0, action.computation_type != schedules.FORWARD)
            for action in order
            if action
        ]
        for order in orders
    ]
