"""What the benchmark measures of tensor, expert and sequence parallelism, on each rank."""

import contextlib
import io
import itertools
import statistics

import torch
import torch.distributed as dist
import torch.nn.functional as F

import dszero
from dszero.zero.runtime import import_deepspeed
from tests.benchmarks.measures import now, on_gpu, seconds
from tests.benchmarks.planning import Llama, Mixtral
from tests.support.training import ALONE, device, fit, hooks

STEPS, TURNS = 14, 3


def batches(axis, steps):
    generator = torch.Generator().manual_seed(dist.get_rank() * (axis == "expert"))
    return torch.randint(256, (steps, 1, 4096 if on_gpu() else 256), generator=generator)


def model_for(axis, size):
    return (Mixtral if axis == "expert" else Llama)(size)


def train(axis, size, stage, steps, callback):
    settings = {"parallel": {axis: dist.get_world_size()}}
    model, data = model_for(axis, size), batches(axis, steps)
    return fit(stage, model, settings, data=data, max_epochs=1, limit_val_batches=0, callbacks=[callback])


def our_times(axis, size, stage):
    ends = []
    model = train(axis, size, stage, STEPS + 1, hooks(on_train_batch_end=lambda *_: ends.append(now())))
    return [later - earlier for earlier, later in itertools.pairwise(ends)], model.trainer.strategy.deepspeed_config


def bare_times(axis, size, config):
    """DeepSpeed's own AutoTP, AutoEP or Ulysses. They change the process for good, so it runs nothing else."""
    module, ranks, unit = model_for(axis, size), dist.get_world_size(), None
    config, optimizer = {key: value for key, value in config.items() if key != "train_batch_size"}, None
    adam = {"type": "AdamW", "params": {"torch_adam": True, "fused": True}}
    deepspeed = import_deepspeed(device())
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # A native build, which dszero does without.
    with contextlib.redirect_stdout(io.StringIO()):
        if axis == "tensor":
            config["tensor_parallel"] = {"autotp_size": ranks}
            config["optimizer"] = adam
        elif axis == "expert":
            config["expert_parallel"] = {"enabled": True, "autoep_size": ranks, "use_grouped_mm": on_gpu()}
            config["optimizer"] = adam
        else:
            from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

            unit = UlyssesSPAttentionHF.register_with_transformers(module.model, "sdpa", ranks, 1)
            config["sequence_parallel_size"] = ranks
            optimizer = torch.optim.AdamW(module.parameters(), fused=True)
        engine = deepspeed.initialize(model=module.model, optimizer=optimizer, config=config, mpu=unit)[0]

    def step(tokens):
        inputs = {"input_ids": tokens, "labels": tokens}
        if axis == "sequence":
            inputs["shift_labels"] = F.pad(tokens[:, 1:], (0, 1), value=-100)
            inputs["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device)[None]
            inputs = {key: value.chunk(ranks, 1)[dist.get_rank()].contiguous() for key, value in inputs.items()}
        engine.backward(engine(**inputs, use_cache=False).loss)
        engine.step()

    return [seconds(lambda tokens=tokens: step(tokens.to(device()))) for tokens in batches(axis, STEPS + 1)][1:]


def step_ratio(ranks, axis, size, stage):
    """They take turns, in fresh processes."""
    ours, bare = [], []
    for _ in range(TURNS):
        ranks.stop()
        times, config = ranks.run(our_times, axis, size, stage)[0]
        ours += times
        bare += ranks.run(bare_times, axis, size, config)[0]
    ranks.stop()
    return statistics.median(ours) / statistics.median(bare)


def share_of_divided_weights(axis, size, stage):
    def look(trainer, module, *_):
        layers = [each for each in module.model.model.layers.modules() if isinstance(each, torch.nn.Linear)]
        layers = [block.mlp.experts for block in module.model.model.layers] if axis == "expert" else layers
        held = dszero.tensors.state_bytes(torch.nn.ModuleList(layers), [])["weights"]
        shares.append(held / sum(weight.nbytes for layer in layers for weight in layer.parameters()))

    shares = []
    train(axis, size, stage, 1, hooks(on_train_batch_end=look))
    return shares[0]


def share_of_activations(size, stage):
    """Of what autograd keeps for the backward, apart from weights, over one device's."""

    def kept(stage):
        sizes = {}

        def note(tensor):
            if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        scope = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        callback = hooks(
            on_train_batch_start=lambda *_: scope.__enter__(), on_before_backward=lambda *_: scope.__exit__()
        )
        train("sequence", size, stage, 1, callback)
        return sum(sizes.values())

    return kept(stage) / kept(ALONE)
