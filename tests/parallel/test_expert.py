"""Expert parallelism of Hugging Face models trains as one device does on all the ranks' batches."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import dszero
from dszero.callbacks import GradientMonitor, ShardedEMA
from tests.support import parallel
from tests.support.decoders import Decoder, tiny
from tests.support.parallel import Fused, Penalised, batches, llama, loader, mixtral
from tests.support.training import ALONE, DDP, assert_close, every_stage, fit, hooks, lightning_log, trainer_for

DIVIDED = {"parallel": {"expert": 2}}
train = functools.partial(parallel.train, "expert")
assert_trains_right = functools.partial(parallel.assert_trains_right, "expert")


def experts_of(module, layer=0):
    return module.model.model.layers[layer].mlp.experts


class Grouped(Decoder):
    """Each group has experts and dense weights, and a schedule of its own."""

    def configure_optimizers(self):
        first = list(self.model.model.layers[0].parameters())
        rest = [param for param in self.parameters() if param not in set(first)]
        optimizer = torch.optim.AdamW([{"params": first, "weight_decay": 0.3}, {"params": rest}], lr=0.02, eps=1e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.5**step, lambda step: 1 + step])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@every_stage
@pytest.mark.parametrize("ranks", [2, 4])
def test_mixtral_with_clipping_accumulation_groups_and_callbacks(stage, ranks, on_ranks):
    on_ranks(ranks, mixtral_trains_right, stage)


def mixtral_trains_right(stage):
    def edit(trainer, module, optimizer):
        for weight in (experts_of(module).down_proj, module.model.model.norm.weight):
            whole = dszero.tensors.read(weight)
            ramp = torch.linspace(0.9, 1.1, whole.numel()).view_as(whole).to(whole)
            dszero.tensors.write(weight, "weight", whole * ramp)
            dszero.tensors.write(weight, "weight", dszero.tensors.read(weight, local=True) * 0.99, local=True)
            dszero.tensors.update_grads(weight, lambda gradient, ramp=ramp: gradient * ramp)
        with dszero.gathered(experts := experts_of(module, 1)):
            experts.gate_up_proj.data[:, 3] *= 0.5

    callbacks = lambda: [hooks(on_before_optimizer_step=edit), GradientMonitor(1), ShardedEMA(0.5)]  # noqa: E731
    with lightning_log() as lines:
        models = assert_trains_right(stage, lambda: mixtral(Grouped), callbacks=callbacks)
    for name in ("grad_norm/total", "update_ratio/total"):
        assert_close(*(model.trainer.callback_metrics[name] for model in models))
    assert len(models[0].trainer.optimizers[0].param_groups) == 2
    assert dist.get_rank() or all(
        text in str(lines) for text in ("expert-parallel groups of 2", "2 layers are sharded")
    )


def with_frozen(part):
    model = mixtral()
    part(model).requires_grad_(False)
    return model


def experts_alone():
    model = mixtral().requires_grad_(False)
    experts_of(model).requires_grad_(True), experts_of(model, 1).requires_grad_(True)
    return model


def with_idle_ranks():
    """A router with equal scores picks the same expert for every token."""
    model = mixtral(num_experts_per_tok=1, output_router_logits=False)
    for layer in model.model.model.layers:
        nn.init.zeros_(layer.mlp.gate.weight).requires_grad_(False)
    return model


MODELS = {
    "eager": lambda: mixtral(experts_implementation="eager"),
    "batched": lambda: mixtral(experts_implementation="batched_mm"),
    "qwen2, with a shared expert": lambda: Decoder(tiny("qwen2_moe")),
    "gpt-oss, with biases": lambda: Decoder(tiny("gpt_oss")),
    "deepseek, with a dense layer": lambda: Decoder(tiny("deepseek_v3")),
    "some experts frozen": lambda: with_frozen(experts_of),
    "only experts train": experts_alone,
    "a rank gets no tokens": with_idle_ranks,
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_other_models(name, stage):
    assert_trains_right(stage, MODELS[name])


SMALL_BUCKETS = {"reduce_bucket_size": 3000}
SETTINGS = {
    "small buckets": (2, {"deepspeed": {"zero_optimization": SMALL_BUCKETS}}),
    "overlap": (1, {"deepspeed": {"zero_optimization": {**SMALL_BUCKETS, "overlap_comm": True}}}),
    "one rank at a time": (2, {"deepspeed": {"zero_optimization": {"use_multi_rank_bucket_allreduce": False}}}),
    "round robin": (2, {"deepspeed": {"zero_optimization": {"round_robin_gradients": True}}}),
    "small weights stay whole": (3, {"deepspeed": {}}),
    "offload": (2, {"activation_checkpointing": True, "offload": {"optimizer": "cpu"}}),
    "all offload": (3, {"activation_checkpointing": True, "offload": {"optimizer": "cpu", "parameters": "cpu"}}),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", SETTINGS)
def test_other_settings(name):
    stage, settings = SETTINGS[name]
    assert_trains_right(stage, lambda: mixtral(Fused), settings=settings)


@pytest.mark.slow
@pytest.mark.ranks(6)
@pytest.mark.parametrize(("stage", "size"), [(2, 2), (1, 3), (3, 3), (2, 6)])
def test_on_six_ranks(stage, size):
    assert_trains_right(stage, lambda: mixtral(num_local_experts=6), size)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_unfreezing_in_mid_run(stage):
    def unfreeze(trainer, module, *_):
        module.requires_grad_(True) if trainer.global_step == 1 else None

    assert_trains_right(
        stage, lambda: with_frozen(experts_of), callbacks=lambda: [hooks(on_train_batch_start=unfreeze)]
    )


class Branching(Decoder):
    """Each batch uses one of three dense weights, before the experts and after them."""

    def __init__(self, model):
        super().__init__(model)
        self.gains = nn.ParameterList(torch.ones(32) for _ in range(3))

    def training_step(self, batch):
        gain = self.gains[batch.input_ids.shape[1] % 3]
        embedded = self.model.get_input_embeddings()(batch.input_ids) * gain
        return self.model(inputs_embeds=embedded, labels=batch.input_ids).loss * self.gains[len(embedded) % 2].mean()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_ranks_that_use_different_dense_weights(stage):
    settings = {"deepspeed": {"zero_optimization": SMALL_BUCKETS}} if stage else {}
    assert_trains_right(stage, lambda: mixtral(Branching), settings=settings, window=1)


class Multimodal(Decoder):
    """Only some batches have an image, so only their tokens need a gradient."""

    def __init__(self, trains_experts):
        super().__init__(mixtral().model.requires_grad_(False))
        self.image = nn.Parameter(torch.ones(32))
        self.model.model.norm.requires_grad_(True), experts_of(self).requires_grad_(trains_experts)

    def training_step(self, batch):
        embedded = self.model.get_input_embeddings()(batch.input_ids)
        return self.model(
            inputs_embeds=embedded + self.image if len(embedded) % 2 else embedded, labels=batch.input_ids
        ).loss


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "trains_experts"), [(0, True), (2, True), (2, False)])
def test_tokens_that_need_a_gradient_on_one_rank_only(stage, trains_experts):
    assert_trains_right(stage, lambda: Multimodal(trains_experts))


class Distilling(Decoder):
    """The loss also goes through a copy of the model."""

    def on_train_start(self):
        with dszero.gathered(self):
            self.options = {"teacher": copy.deepcopy(self.model)}

    def training_step(self, batch):
        embedded = self.model.get_input_embeddings()(batch.input_ids)
        teacher, student = (each(inputs_embeds=embedded).logits for each in (self.options["teacher"], self.model))
        return (teacher.roll(1, 1) - student).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "size"), [(2, 2), (3, 2), (3, 1)])
def test_a_deep_copy_is_an_ordinary_model(stage, size):
    actual, expected = assert_trains_right(stage, lambda: mixtral(Distilling), size)
    copies = Decoder(actual.options["teacher"]), Decoder(copy.deepcopy(expected.options["teacher"]))  # It is shared.
    assert_close(*(train(own, each.train(), size) for own, each in zip((stage, ALONE), copies, strict=True)))


class Choosy(Decoder):
    def backward(self, loss):
        loss.backward(inputs=[experts_of(self).down_proj, experts_of(self, 1).gate_up_proj])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_backward_to_some_weights(stage):
    assert_trains_right(stage, lambda: mixtral(Choosy))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "precision"), [(2, "bf16-mixed"), (0, "bf16-true"), (2, "bf16-true"), (3, "bf16-true"), (1, "16-true")]
)
def test_half_precision_is_as_near_as_with_all_experts(stage, precision):
    parallel.assert_as_near_as_unsplit("expert", stage, precision, mixtral)


@pytest.mark.ranks(4)
@every_stage
def test_an_overflow_in_one_ranks_expert_skips_the_step_on_all(stage):
    def spoil(trainer, module):
        if dist.get_rank() == 3:
            experts_of(module).down_proj.register_hook(lambda gradient: torch.full_like(gradient, torch.inf))

    settings = {"deepspeed": {"fp16": {"initial_scale_power": 6, "hysteresis": 1}}}
    model = train(stage, mixtral(), 2, settings, precision="16-true", callbacks=[hooks(on_train_start=spoil)])
    assert_close(model, mixtral().half(), 0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("format", ["full", "sharded"])
def test_a_checkpoint_resumes_under_other_meshes_and_ddp(format, tmp_path):
    runs = [(3, 2), (DDP if format == "full" else 1, 1), (0, 2), (1, 4), (2, 2), (3, 4)]
    path = None
    for epoch, (stage, size) in enumerate(runs, 1):
        settings = {"checkpoint": {"format": format}, "parallel": {"expert": size}}
        flags = {"max_epochs": epoch, "callbacks": [saver := ModelCheckpoint(tmp_path / str(epoch))], "ckpt_path": path}
        model, path = fit(stage, mixtral(), settings, data=loader(8), **flags), saver.best_model_path
    assert_close(model, fit(DDP, mixtral(), max_epochs=len(runs), data=loader(8)))


class Evaluated(Decoder):
    def validation_step(self, batch):
        self.log("loss", self.model(**batch, labels=batch.input_ids).loss, sync_dist=True, batch_size=1)

    def predict_step(self, batch):
        length = 2 + int(batch.input_ids.sum()) % 3
        return self.model.generate(batch.input_ids[1:2, :3], max_new_tokens=length, do_sample=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("count", [4, 5])
def test_evaluation_on_even_and_uneven_batches_and_a_later_trainer(stage, count):
    data = DataLoader(batches(count), 1, collate_fn=lambda rows: rows[0])
    model = mixtral(Evaluated, output_router_logits=False)
    actual = trainer_for(stage, DIVIDED).validate(model, data, verbose=False)
    predicted = trainer_for(stage, DIVIDED).predict(model, data)
    assert_close(actual, trainer_for(3).validate(model, data, verbose=False))
    assert_close(predicted, trainer_for(ALONE).predict(model, data)[dist.get_rank() :: 2])
    assert all(type(param) is nn.Parameter and not vars(param) for param in experts_of(model).parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_the_users_code_sees_true_shapes_and_never_a_piece(stage):
    def look(trainer, module, *_):
        weight = experts_of(module).down_proj
        assert weight.shape == (4, 32, 40) and dszero.tensors.held(module.state_dict()[name]).numel() == 2 * 32 * 40
        assert_close(weight.detach().norm(), dszero.tensors.read(weight).norm())
        with dszero.gathered(module), torch.no_grad():
            if trainer.is_global_zero:
                logits.append(module.model(tokens.to(module.device)).logits.cpu())

    name, logits, tokens = "model.model.layers.0.mlp.experts.down_proj", [], batches(1)[0].input_ids
    model = train(stage, mixtral(), callbacks=[hooks(on_train_epoch_end=look)])
    assert_close(logits, [model.model(tokens).logits][dist.get_rank() :])


class Repeating(Decoder):
    def training_step(self, batch):
        return sum(Decoder.training_step(self, batch) for _ in range(1 + dist.get_rank()))


class Selective(Decoder):
    def backward(self, loss):
        loss.backward(inputs=[experts_of(self).down_proj] if dist.get_rank() else None)


class HalfGathered(Decoder):
    def on_train_start(self):
        with dszero.gathered([experts_of(self).down_proj]), torch.no_grad():
            self.model(batches(1)[0].input_ids.to(self.device))


def tied():
    model = mixtral()
    experts_of(model, 1).down_proj = experts_of(model).down_proj
    return model


def adapted(**targets):
    from peft import LoraConfig, get_peft_model

    return Decoder(get_peft_model(mixtral().model, LoraConfig(init_lora_weights=False, **targets)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_adapters_on_other_layers(stage):
    assert_trains_right(stage, lambda: adapted(target_modules=["q_proj", "v_proj"]))


REFUSED = {
    "has an adapter": lambda: adapted(target_modules=[], target_parameters=["experts.down_proj"]),
    "finds no experts in Decoder": llama,
    r"does not divide the experts of .*experts \(3\).*Set it to 1": lambda: mixtral(num_local_experts=3),
    "is tied to another": tied,
    "no second derivatives": lambda: mixtral(Penalised, attn_implementation="eager"),
    "runs the backward of .* while .* runs model": lambda: mixtral(Repeating),
    "returns the gradients of .* while rank 1 ends": lambda: mixtral(Selective),
    "Gather the whole module": lambda: mixtral(HalfGathered),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_right(message):
    with pytest.raises(dszero.DSZeroError, match=message):
        train(2, REFUSED[message]())


@pytest.mark.parametrize("key", ["contiguous_gradients", "reduce_scatter"])
def test_engine_settings_that_would_mix_up_the_experts(key):
    with pytest.raises(dszero.ConfigError, match=f"{key}.*needs it to tell experts from other weights"):
        dszero.DSZeroStrategy(**DIVIDED, deepspeed={"zero_optimization": {key: False}})


@pytest.mark.ranks(2)
def test_a_size_that_does_not_divide_the_ranks():
    with pytest.raises(dszero.ConfigError, match=r"the job's 2 ranks. Use 4 ranks, or parallel.expert=2"):
        train(2, mixtral(), 4)


class Either(nn.ModuleList):
    def forward(self, features):
        return self[dist.get_rank()](features)


class DroppingLayers(Decoder):
    def __init__(self):
        super().__init__(Either(layer.mlp for layer in mixtral().model.model.layers))

    def training_step(self, batch):
        return self.model(torch.ones(1, 3, 32, device=self.device)).sum()


@pytest.mark.ranks(2)
def test_ranks_that_run_other_experts_inside_a_leaf_module():
    settings = {"deepspeed": {"zero_optimization": {"leaf_module": {"classes": ["Either"]}}}}
    with pytest.raises(dszero.ShardError, match=r"runs model\.0\.experts at .*, while rank 1 runs model\.1\.experts"):
        train(3, DroppingLayers(), settings=settings)
