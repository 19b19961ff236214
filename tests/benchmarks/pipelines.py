"""What the benchmark measures of a pipeline, on each rank."""

import contextlib
import io
import itertools
import statistics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dszero
from dszero.recipes import GPT
from dszero.zero.runtime import starting
from tests.benchmarks.measures import SIZES, now, on_gpu, seconds
from tests.support.memory import LiveBytes
from tests.support.training import device, hooks, trainer_for

MICRO_BATCHES, ROWS, LENGTH = 8, 1, 128
STEPS, TURNS = 4, 3


def batches(micro_batches, steps):
    rows, length = (4, 1024) if on_gpu() else (ROWS, LENGTH)
    return torch.randint(256, (steps, micro_batches * rows, length + 1))


def fit(size, stage, data, micro_batches, callback):
    model, pipeline = GPT(**SIZES[size], context=data.shape[-1] - 1), {"stages": dist.get_world_size()}
    settings = {"pipeline": {**pipeline, "micro_batches": micro_batches, "partition": "uniform"}}
    trainer = trainer_for(stage, settings, max_epochs=1, limit_val_batches=0, callbacks=[callback])
    trainer.fit(model, data)
    return trainer.strategy.deepspeed_config


class Embed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tokens, self.positions = model.tokens, model.positions

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))


def by_hand(size, config, data):
    """DeepSpeed's own loop, with the same layers, cuts, optimizer and engine settings."""
    model, rows = GPT(**SIZES[size], context=data.shape[-1] - 1), data.shape[1] // MICRO_BATCHES
    config = {**config, "train_micro_batch_size_per_gpu": rows, "gradient_accumulation_steps": MICRO_BATCHES}
    del config["train_batch_size"]
    layers = [Embed(model), *model.blocks, model.head]
    with starting(device(), config) as deepspeed, contextlib.redirect_stdout(io.StringIO()):
        pipe = deepspeed.PipelineModule(
            layers,
            dist.get_world_size(),
            loss_fn=lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
            partition_method="uniform",
        )
        optimizer = torch.optim.AdamW(pipe.parameters(), 1e-3, fused=True)
        engine = deepspeed.initialize(model=pipe, optimizer=optimizer, config=config)[0]
    steps = ([(part[:, :-1], part[:, 1:]) for part in batch.split(rows)] for batch in data)
    times = [seconds(lambda parts=parts: engine.train_batch(iter(parts))) for parts in steps]
    engine.destroy()
    deepspeed.utils.groups.mpu = None
    return times[1:]


def step_times(size, stage):
    """Median seconds of a step: ours, from one batch's start to the next, and by hand. They take turns."""
    ours, theirs = [], []
    for _ in range(TURNS):
        starts, data = [], batches(MICRO_BATCHES, STEPS + 1)
        clock = hooks(on_train_batch_end=lambda *_, starts=starts: starts.append(now()))
        config = fit(size, stage, data, MICRO_BATCHES, clock)
        ours += [later - earlier for earlier, later in itertools.pairwise(starts)]
        theirs += by_hand(size, config, data)
    return statistics.median(ours), statistics.median(theirs)


def memory(size, stage, micro_batches):
    """This rank's share of the whole model's state, and its peak of live tensors beyond that state in a step."""
    live, seen = LiveBytes(), {}

    def before_step(trainer, module, optimizer):
        seen["state"] = sum(dszero.tensors.state_bytes(module, [optimizer]).values())
        seen["whole"] = 16 * sum(dszero.tensors.shape(param).numel() for param in module.parameters())

    def before_backward(trainer, module, loss):
        seen["activations"], live.peak = live.peak - live.now, 0

    def after_batch(*_):
        live.peak = 0

    callback = hooks(
        on_before_optimizer_step=before_step, on_before_backward=before_backward, on_train_batch_end=after_batch
    )
    with live:
        fit(size, stage, batches(micro_batches, 2), micro_batches, callback)
    return seen["state"] / seen["whole"], seen["activations"]


def bubbles(schedule, micro_batches=4):
    """The median measured bubble, and the formula's. Eight equal blocks are cut evenly, and the ends are small."""
    seen, data = [], batches(2 * micro_batches, 12)

    def note(trainer, *_):
        times = trainer.strategy.stage_times
        waiting = sum(each["wait"] for each in times) / sum(sum(each.values()) for each in times)
        seen.append((waiting, trainer.strategy.expected_bubble))

    pipeline = {"stages": dist.get_world_size(), "micro_batches": micro_batches, "schedule": schedule}
    trainer = trainer_for(
        1, {"pipeline": pipeline}, max_epochs=1, limit_val_batches=0, callbacks=[hooks(on_train_batch_end=note)]
    )
    trainer.fit(GPT(8, 384, context=data.shape[-1] - 1), data)
    return statistics.median(each for each, _ in seen[2:]), seen[-1][1]
