"""Training with `parallel.AXIS`, against one device that takes the replicas' batches together."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from tests.support import oracles
from tests.support.decoders import WORDS, Decoder, tiny
from tests.support.training import ALONE, assert_close, fit

GATHERING = {"zero_optimization": {"stage3_param_persistence_threshold": 10}}


def batches(count=10):
    """Of changing lengths, padded on either side, with whole parts that have no label."""
    from transformers import BatchEncoding

    generator, found = torch.Generator().manual_seed(3), []
    for index in range(count):
        tokens = torch.randint(3, WORDS, (2 + index % 2, 8 + 4 * (index % 3)), generator=generator)
        tokens[0, :3], tokens[1:, 3:] = 0, tokens[1:, 3:] * (index % 2)
        tokens[0, tokens.shape[1] // 2 :] *= index % 4 != 0
        tokens[1, :3] = 4
        found.append(BatchEncoding({"input_ids": tokens, "attention_mask": (tokens > 0).long()}))
    return found


def loader(count=10, **sampler):
    data = batches(count)
    return DataLoader(
        data, None, sampler=DistributedSampler(data, shuffle=False, **sampler), collate_fn=lambda each: each
    )


def train(axis, stage, model, size=2, settings=None, window=2, ckpt_path=None, **flags):
    """The oracle accumulates the replicas' batches."""
    sharers, flags = 1 if axis == "expert" else size, {"max_epochs": 1, "gradient_clip_val": 0.5, **flags}
    replicas = dist.get_world_size() // sharers
    count = max(8, 4 * replicas)
    if stage == ALONE:
        data, window = loader(count, num_replicas=1, rank=0), window * replicas
    else:
        data = loader(count, num_replicas=replicas, rank=dist.get_rank() // sharers)
    settings = {"parallel": {axis: size}, "deepspeed": GATHERING if stage == 3 else {}, **(settings or {})}
    return fit(stage, model, settings, data=data, ckpt_path=ckpt_path, accumulate_grad_batches=window, **flags)


def assert_trains_right(axis, stage, make, size=2, settings=None, tolerance=1e-5, callbacks=list, **flags):
    def run(each):
        return train(axis, each, make(), size, settings, callbacks=callbacks(), **flags)

    actual, expected = run(stage), oracles.once(lambda: run(ALONE), axis, make, size, callbacks, *flags.items())
    assert (
        max((new - old).abs().max() for new, old in zip(expected.parameters(), make().parameters(), strict=True)) > 1e-3
    )
    assert_close(actual, expected, tolerance)
    return actual, expected


def llama(**changes):
    return Decoder(tiny("llama", **changes))


def mixtral(kind=Decoder, **changes):
    sizes = {"num_local_experts": 4, "num_hidden_layers": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    return kind(tiny("mixtral", **sizes | changes))


class Fused(Decoder):
    """It needs no native build to be offloaded."""

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-2, fused=True)


class Penalised(Decoder):
    def training_step(self, batch):
        loss = super().training_step(batch)
        return torch.autograd.grad(loss, self.model.get_input_embeddings().weight, create_graph=True)[0].sum()


def assert_as_near_as_unsplit(axis, stage, precision, make=llama):
    """To fp32, in half precision."""
    exact = train(axis, ALONE, make())
    scale = {"deepspeed": {"fp16": {"initial_scale_power": 6}}} if precision == "16-true" else {}
    flags = {"max_epochs": 1, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "precision": precision}
    data = loader(8) if axis == "expert" else loader(8, num_replicas=1, rank=0)
    unsplit = fit(stage, make(), scale, data=data, **flags)
    errors = [
        torch.cat(
            [(own.float() - other).flatten() for own, other in zip(each.parameters(), exact.parameters(), strict=True)]
        ).norm()
        for each in (train(axis, stage, make(), settings=scale, precision=precision), unsplit)
    ]
    assert errors[0] < 1.5 * errors[1]
