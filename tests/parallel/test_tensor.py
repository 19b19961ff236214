"""Tensor parallelism trains as one device does on the replicas' batches together."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import dszero
from dszero.callbacks import GradientMonitor, ShardedEMA
from dszero.recipes import GPT, TextData
from tests.support import parallel
from tests.support.decoders import Decoder, tiny
from tests.support.parallel import Fused, batches, llama, loader
from tests.support.ranks import devices
from tests.support.training import (
    ALONE,
    DDP,
    Net,
    assert_close,
    dataset,
    every_stage,
    fit,
    hooks,
    lightning_log,
    trainer_for,
)

DIVIDED = {"parallel": {"tensor": 2}}
train = functools.partial(parallel.train, "tensor")
assert_trains_right = functools.partial(parallel.assert_trains_right, "tensor")


@every_stage
@pytest.mark.parametrize("ranks", [2, 4])
def test_llama_with_clipping_accumulation_and_callbacks(stage, ranks, on_ranks):
    on_ranks(ranks, llama_trains_right, stage)


def llama_trains_right(stage):
    def edit(trainer, module, optimizer):
        for weight in (module.model.model.layers[0].mlp.down_proj.weight, module.model.model.norm.weight):
            whole = dszero.tensors.read(weight)
            ramp = torch.linspace(0.9, 1.1, whole.numel()).view_as(whole).to(whole)
            dszero.tensors.write(weight, "weight", whole * ramp)
            dszero.tensors.write(weight, "weight", dszero.tensors.read(weight, local=True) * 0.99, local=True)
            dszero.tensors.update_grads(weight, lambda gradient, ramp=ramp: gradient * ramp)
            dszero.tensors.update_grads(weight, lambda gradient: gradient * 2, local=True)
        with dszero.gathered(layer := module.model.model.layers[1].self_attn):
            layer.o_proj.weight.data[:, 3] *= 0.5

    callbacks = lambda: [hooks(on_before_optimizer_step=edit), GradientMonitor(1), ShardedEMA(0.5)]  # noqa: E731
    with lightning_log() as lines:
        models = assert_trains_right(stage, lambda: llama(attention_bias=True), callbacks=callbacks)
    for name in ("grad_norm/total", "update_ratio/total"):
        assert_close(*(model.trainer.callback_metrics[name] for model in models))
    assert dist.get_rank() or any("21 layers are sharded" in line for line in lines)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("stage", "engine"), [(0, {}), (2, {}), (3, {}), (3, parallel.GATHERING)])
def test_edits_in_place_last(stage, engine):
    def shrink(trainer, module, *_):
        for param in module.parameters() if trainer.fit_loop.epoch_loop._accumulated_batches_reached() else ():
            param.data.mul_(0.9)

    assert_trains_right(stage, llama, 2, {"deepspeed": engine}, callbacks=lambda: [hooks(on_train_batch_end=shrink)])


def test_a_wrong_plan_behind_a_residual_is_refused(on_ranks):
    on_ranks(2, refuses_a_fused_layer_as_a_plain_one)


def refuses_a_fused_layer_as_a_plain_one():
    model = GPT(width=32, context=16)
    model.tensor_plan = lambda: GPT.tensor_plan(model) | {"blocks.*.attention_in.1": "column"}
    nn.init.zeros_(model.blocks[0].attention_out.weight)
    with pytest.raises(dszero.ConfigError, match=r"blocks\.0 gives another result"):
        trainer_for(2, DIVIDED, max_steps=1).fit(model, TextData(None, 4, 16))


class Clipping(Decoder):
    """As code for DDP does, it takes whole gradients."""

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.model.model.layers[0].parameters(), 0.01)


class Regularised(Decoder):
    """Its loss uses a column layer's input, which a hook has seen. Another hook computes one with a weight."""

    def training_step(self, batch):
        seen, attention = [], self.model.model.layers[1].self_attn
        gain = self.model.model.norm
        with (
            attention.k_proj.register_forward_hook(lambda _, inputs, __: seen.extend(inputs)),
            attention.v_proj.register_forward_pre_hook(lambda _, inputs: gain(*inputs)),
        ):
            return super().training_step(batch) + seen[0].sin().mean()


def with_a_forward_of_its_own():
    model = llama()
    layer = model.model.model.layers[0].mlp.down_proj
    layer.forward = lambda features: 3 * nn.Linear.forward(layer, features)
    return model


def half_frozen():
    model = llama()
    model.model.model.layers[0].requires_grad_(False)
    return model


MODELS = {
    "mixtral": lambda: Decoder(tiny("mixtral")),
    "qwen3, whose heads share a norm": lambda: Decoder(tiny("qwen3")),
    "whole gradients": lambda: Clipping(tiny("llama")),
    "a head of its own": lambda: llama(tie_word_embeddings=False, vocab_size=98),
    "a hook on an input": lambda: Regularised(tiny("llama")),
    "a layer with a forward of its own": with_a_forward_of_its_own,
    "frozen": half_frozen,
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_other_models(name, stage):
    assert_trains_right(stage, MODELS[name])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_layers_with_one_input_sum_its_gradient_once(stage):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        train(stage, llama(), window=1, max_steps=1)
    tensors = [call.kwargs["tensor"] for call in all_reduce.call_args_list if "tensor" in call.kwargs]
    assert sum(tensor.shape == (2, 8, 32) for tensor in tensors) == 3 * 4  # Of 3 blocks. Each has 7 divided layers.


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_each_rank_may_watch_other_layers(stage):
    def watch(trainer, module):
        attention = module.model.model.layers[dist.get_rank()].self_attn
        attention.q_proj.register_forward_hook(lambda *_: None)
        attention.k_proj.register_full_backward_hook(lambda *_: None)

    assert_trains_right(stage, llama, callbacks=lambda: [hooks(on_train_start=watch)])


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("stage", "parameters"), [(2, "none"), (3, "cpu")])
def test_with_recomputation_and_offload(stage, parameters):
    settings = {"activation_checkpointing": True, "offload": {"optimizer": "cpu", "parameters": parameters}}
    assert_trains_right(stage, lambda: Fused(tiny("llama")), settings=settings)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_unfreezing_in_mid_run(stage):
    def unfreeze(trainer, module, *_):
        module.requires_grad_(True) if trainer.global_step == 1 else None

    assert_trains_right(stage, half_frozen, callbacks=lambda: [hooks(on_train_batch_start=unfreeze)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "precision"), [(2, "bf16-mixed"), (0, "bf16-true"), (3, "bf16-true"), (1, "16-true")]
)
@pytest.mark.slow
def test_half_precision_is_as_near_as_without_pieces(stage, precision):
    parallel.assert_as_near_as_unsplit("tensor", stage, precision)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("format", ["full", "sharded"])
@pytest.mark.exhaustive
def test_a_checkpoint_resumes_under_other_meshes_and_ddp(format, tmp_path):
    path, data = None, loader(num_replicas=1, rank=0)
    same = {"data": DataLoader(list(data), 1, collate_fn=lambda rows: rows[0]), "use_distributed_sampler": False}
    runs = [(3, 2), (DDP if format == "full" else 1, 1), (0, 2), (1, 4), (2, 2), (3, 2)]
    make = lambda: llama(num_key_value_heads=4)  # noqa: E731
    for epoch, (stage, size) in enumerate(runs, 1):
        settings = {"checkpoint": {"format": format}, "parallel": {"tensor": size}}
        flags = {"max_epochs": epoch, "callbacks": [saver := ModelCheckpoint(tmp_path / str(epoch))], "ckpt_path": path}
        model, path = fit(stage, make(), settings, limit_train_batches=2, **flags, **same), saver.best_model_path
    assert_close(model, fit(ALONE, make(), max_epochs=len(runs), limit_train_batches=2, **same))


@pytest.mark.ranks(4)
def test_a_checkpoint_without_frozen_weights_resumes_without_pieces(tmp_path):
    settings = {"checkpoint": {"exclude_frozen": True}}
    model = train(3, half_frozen(), settings=settings, callbacks=[saver := ModelCheckpoint(tmp_path)])
    assert not any("layers.0" in name for name in torch.load(saver.best_model_path, "cpu")["state_dict"])
    assert_close(train(2, half_frozen(), 1, ckpt_path=saver.best_model_path), model, 0)


class Evaluated(Decoder):
    def validation_step(self, batch):
        self.log("batches", 1.0, reduce_fx="sum", sync_dist=True, batch_size=1)
        self.log("loss", self.model(**batch, labels=batch.input_ids).loss, sync_dist=True, batch_size=1)

    def predict_step(self, batch):
        return self.model.generate(batch.input_ids[1:2, :3], max_new_tokens=3, do_sample=False)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.exhaustive
def test_evaluation_and_a_later_trainer(stage):
    data, model = DataLoader(batches(4), 1, collate_fn=lambda rows: rows[0]), Evaluated(tiny("llama"))
    actual = trainer_for(stage, DIVIDED, inference_mode=True).validate(model, data, verbose=False)
    predicted = trainer_for(stage, DIVIDED).predict(model, data)
    assert_close(actual, trainer_for(3).validate(model, data, verbose=False))
    assert_close(predicted, trainer_for(ALONE).predict(model, data)[dist.get_rank() // 2 :: 2])
    assert all(type(param) is nn.Parameter and not hasattr(param, "_dszero") for param in model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_the_users_code_sees_true_shapes_and_never_a_piece(stage):
    def look(trainer, module, *_):
        weight = module.model.model.layers[0].mlp.down_proj.weight
        assert weight.shape == (32, 40) and dszero.tensors.held(module.state_dict()[name]).numel() == 32 * 20
        assert_close(weight.detach().norm(), dszero.tensors.read(weight).norm())
        with dszero.gathered(module), torch.no_grad():
            twins.append(copy.deepcopy(module.model))
            if trainer.is_global_zero:
                assert_close(*(each(tokens.to(module.device)).logits for each in (module.model, twins[0])))

    name, twins, tokens = "model.model.layers.0.mlp.down_proj.weight", [], batches(1)[0].input_ids
    model = train(stage, llama(), callbacks=[hooks(on_train_epoch_end=look)])
    assert_close(twins[0], model.model, 0)


class Planned(Net):
    def __init__(self, middle=nn.Tanh, plan=None):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(53, 40), middle(), nn.Linear(40, 53), nn.Dropout(0.3, inplace=True))
        self.plan = {"frozen.0": "column", "frozen.2": "row"} | (plan or {})

    def tensor_plan(self):
        return self.plan


class Taught(Planned):
    """A copy of its block runs first."""

    def on_train_start(self):
        with dszero.gathered(self):
            self.teacher = copy.deepcopy(self.frozen)

    def training_step(self, batch, batch_idx):
        return self.teacher(self.hidden(self.embed(batch[0]))).mean() + self.loss(batch)


def fit_planned(stage, model):
    torch.manual_seed(dist.get_rank() * (stage != ALONE))  # Rank 0's draws count.
    return fit(stage, model, DIVIDED, data=DataLoader(dataset(24), 8), use_distributed_sampler=False)


@pytest.mark.ranks(2)
@every_stage
def test_a_declared_plan_with_dropout_and_a_shared_weight(stage):
    assert_close(*(fit_planned(each, Planned(nn.PReLU, {"frozen.1": "shared"})) for each in (stage, ALONE)))


@pytest.mark.ranks(4)
def test_the_recipe_with_its_fused_layer_passes_verify():
    strategy = dszero.DSZeroStrategy(stage=3, parallel_devices=devices(4), **DIVIDED)
    result = dszero.verify(lambda: GPT(width=32, context=16), TextData(None, 4, 16), strategy=strategy, devices=1)
    assert result, str(result)


REFUSED = {
    "finds no pair of column and row layers in Net": Net,
    "frozen gives another result when sharded": lambda: Planned(lambda: nn.Softmax(-1)),
    "gives another result": lambda: Taught(lambda: nn.Softmax(-1)),
    r"different gradients for frozen\.1\.weight": lambda: Planned(nn.PReLU),
    "norm gets the same input on all ranks": lambda: Planned(plan={"norm": "shared"}),
    "matches none of": lambda: Planned(plan={"absent.*": "row"}),
    "is none of 'column'": lambda: Planned(plan={"back": "colwise"}),
    "only a plain nn.Linear or Conv1D": lambda: Planned(plan={"embed": "column"}),
    r"does not divide the heads or features of back \(101\). Set it to 1": lambda: Planned(plan={"back": "column"}),
    "embed.weight is tied": lambda: Planned(plan={"head": "row"}),
    r"k_proj \(1\).*Set it to 1": lambda: llama(num_key_value_heads=1),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", REFUSED)
def test_plans_that_cannot_be_right(message):
    with pytest.raises(dszero.ConfigError, match=message):
        fit_planned(2, REFUSED[message]())
