"""Tensor parallelism beyond column and row layers: the vocabulary, experts, adapters, attention and dropout."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dszero
from dszero.parallel.tensor.logits import Source
from tests.support import parallel
from tests.support.decoders import WORDS, Decoder, tiny
from tests.support.training import ALONE, assert_close, hooks

EVEN = WORDS + 1
train = functools.partial(parallel.train, "tensor")
assert_trains_right = functools.partial(parallel.assert_trains_right, "tensor")


def llama(kind=Decoder, **changes):
    return kind(tiny("llama", **{"vocab_size": EVEN, "num_hidden_layers": 1, "pad_token_id": 0, **changes}))


def gemma():
    """It scales its embeddings, and caps its logits."""
    sizes = {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 1}
    return Decoder(tiny("gemma2", vocab_size=EVEN, final_logit_softcapping=0.5, **sizes))


def with_lora(family="llama", **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2", **options
    )
    return Decoder(get_peft_model(tiny(family, vocab_size=EVEN, num_hidden_layers=2), config))


class Seq2Seq(Decoder):
    def __init__(self, batch_first=True):
        super().__init__(None)
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(EVEN, 16), nn.Linear(16, EVEN)
        self.model = nn.Transformer(16, 4, 1, 1, 24, 0.0, batch_first=batch_first)

    def tensor_plan(self):
        layers = {"self_attn": "attention", "linear1": "column", "linear2": "row"}
        plan = {f"model.*.layers.*.{name}": style for name, style in layers.items()}
        return plan | {
            "model.decoder.layers.*.multihead_attn": "attention",
            "embed": "vocabulary",
            "head": "vocabulary",
        }

    def training_step(self, batch):
        tokens = batch.input_ids
        x = self.embed(tokens if self.model.batch_first else tokens.T)
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x = self.model(x, x, tgt_mask=causal, src_key_padding_mask=tokens == 0, memory_key_padding_mask=tokens == 0)
        logits = self.head(x if self.model.batch_first else x.transpose(0, 1))
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], ignore_index=0, label_smoothing=0.1)


MODELS = {
    "tied": (llama, 0.98),
    "untied": (lambda: llama(tie_word_embeddings=False), 0.98),
    "gemma": (gemma, 0.97),
    "gpt2": (lambda: Decoder(tiny("gpt2", vocab_size=EVEN, num_hidden_layers=2)), 0.94),
    "experts": (lambda: parallel.mixtral(vocab_size=EVEN, intermediate_size=32), 0.98),
    "lora": (with_lora, 0.87),
    "lora on gpt2": (lambda: with_lora("gpt2"), 0.88),
    "nn.Transformer": (Seq2Seq, 0.95),
    "nn.Transformer, time first": (lambda: Seq2Seq(False), 0.95),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_whole_model_is_sharded_and_no_rank_has_the_logits(name, stage):
    def look(trainer, module):
        held = sum(dszero.tensors.held(each).numel() for each in module.state_dict().values())
        sharded.append(2 - 2 * held / sum(each.numel() for each in module.state_dict().values()))

    (make, least), sharded = MODELS[name], []
    with mock.patch.object(Source, "all_gather", side_effect=AssertionError("The logits were all-gathered.")):
        assert_trains_right(stage, make)
    train(stage, make(), max_steps=1, callbacks=[hooks(on_train_end=look)])
    assert sharded[0] > least


def edited(logits, labels):
    logits[..., 5] = -1e4
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def edited_after_a_view(logits, labels):
    flat, copy = logits.flatten(0, 1), logits * 2
    logits.mul_(3)
    return F.cross_entropy(flat, labels.flatten()) + F.cross_entropy(copy.mT, labels)


def given_other_data(logits, labels):
    logits.data = logits.data.clamp(-0.1, 0.1) * 9
    return F.cross_entropy(logits.mT, labels)


def read_in_inference_mode(logits, labels):
    with torch.inference_mode():
        logits.argmax(-1)
    return edited(logits, labels)


def capped(logits, labels):
    return F.cross_entropy(logits.tanh().mT, labels)


LOSSES = {
    "given other data": given_other_data,
    "read in inference mode": read_in_inference_mode,
    "transposed in place": lambda logits, labels: F.cross_entropy(logits.transpose_(1, 2), labels),
    "in a checkpoint": functools.partial(checkpoint, capped, use_reentrant=False),
    "edited": edited,
    "edited after a view": edited_after_a_view,
    "log_softmax": lambda logits, labels: -logits.log_softmax(-1).gather(-1, labels[..., None]).mean(),
    "with a z-loss": lambda logits, labels: F.cross_entropy(logits.mT, labels) + logits.logsumexp(-1).square().mean(),
    "class weights": lambda logits, labels: F.cross_entropy(logits.mT, labels, torch.arange(EVEN).to(logits) + 1),
    "soft labels": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), logits.detach().flatten(0, 1) ** 2),
    "split": lambda logits, labels: sum(each.logsumexp(-1).mean() for each in logits.split(1)),
    "some words": lambda logits, labels: F.cross_entropy(logits[..., :50].mT, labels % 50),
    "masked rows": lambda logits, labels: F.cross_entropy(logits[labels > 0], labels[labels > 0]),
    "per token": lambda logits, labels: nn.CrossEntropyLoss(reduction="none")(logits.mT / 2, labels).square().mean(),
}


class OwnLoss(Decoder):
    def training_step(self, batch):
        return LOSSES[self.loss](self.model(**batch).logits, batch.input_ids)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loss", LOSSES)
def test_any_other_use_of_the_logits(loss):
    kind = type("Kind", (OwnLoss,), {"loss": loss})
    assert_close(*(train(stage, llama(kind), max_steps=2) for stage in (2, ALONE)))


class Returning(Decoder):
    def training_step(self, batch):
        output = self.model(**batch, labels=batch.input_ids)
        return {"loss": output.loss, "logits": output.logits.detach()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reader", ["a forward hook", "a callback"])
def test_one_rank_may_read_the_logits(reader):
    def run(stage):
        model, seen, reads = llama(Returning), [], stage == ALONE or dist.get_rank() == 0
        if reads and reader == "a forward hook":
            model.model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.max().item()))
        note = hooks(
            on_train_batch_end=lambda _, __, output, *___: reads and seen.append(output["logits"].max().item())
        )
        return train(stage, model, max_steps=1, callbacks=[note] * (reader == "a callback")), seen

    (actual, seen), (expected, right) = run(2), run(ALONE)
    assert_close(actual, expected)
    assert dist.get_rank() or seen == pytest.approx(right, abs=1e-5)


class Fusing(Decoder):
    """It uses sharded weights outside their layers."""

    def training_step(self, batch):
        logits = F.linear(self.model.model(**batch).last_hidden_state, self.model.lm_head.weight)
        return F.cross_entropy(logits.mT, batch.input_ids) + self.model.model.layers[0].mlp.up_proj.weight.norm()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_weight_that_the_step_uses_itself(stage):
    assert_trains_right(stage, lambda: llama(Fusing))


class Chunking(Decoder):
    def training_step(self, batch):
        def loss(hidden, labels):
            return F.cross_entropy(self.model.lm_head(hidden).mT, labels)

        chunks = zip(self.model.model(**batch).last_hidden_state.chunk(2, 1), batch.input_ids.chunk(2, 1), strict=True)
        return sum(checkpoint(loss, *each, use_reentrant=False) for each in chunks)


class Penalised(Decoder):
    """Its shared modules are called, read directly and penalised."""

    def __init__(self):
        super().__init__(None)
        torch.manual_seed(0)
        self.up, self.down, self.inner = nn.Linear(1, 16), nn.Linear(16, 3), nn.Sequential(nn.LayerNorm(4))

    def tensor_plan(self):
        return {"up": "column", "down": "row", "inner": "shared", "inner.0": "shared"}

    def training_step(self, batch):
        heads = self.up(batch.input_ids[..., None] / WORDS).relu_().unflatten(-1, (-1, 4))
        loss = self.down((self.inner(heads) + heads * self.inner[0].weight).flatten(-2)).square().mean()
        return loss + 0.1 * sum(each.square().sum() for each in self.inner.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "make"), [(2, Penalised), (3, Penalised), (3, functools.partial(llama, Chunking))])
def test_penalties_and_checkpoints(stage, make):
    assert_trains_right(stage, make)


@pytest.mark.ranks(2)
def test_a_users_block_in_a_hugging_face_model_is_checked():
    def forward(self, x):
        return self.down_proj(self.gate_proj(x).softmax(-1) * self.up_proj(x))

    model = llama()
    mlp = model.model.model.layers[0].mlp
    mlp.__class__ = type("Mixing", (type(mlp),), {"forward": forward})
    with pytest.raises(dszero.ConfigError, match="gives another result when sharded"):
        train(2, model)


class Dropping(Decoder):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(1, 128), nn.Dropout(), nn.Linear(128, 64), nn.Dropout()))

    def tensor_plan(self):
        return {"model.0": "column", "model.2": "row"}

    def training_step(self, batch):
        return self.model(batch.input_ids[..., None].float()).square().mean()


def masks_of(layers):
    masks = {}
    for layer in layers:
        layer.register_forward_hook(lambda layer, _, output: masks.update({layer: (output == 0).flatten().tolist()}))
    return masks


def are_alike(mask):
    dist.all_gather_object(masks := [None] * 2, mask)
    assert any(mask)
    return masks[0] == masks[1]


@pytest.mark.ranks(2)
def test_ranks_draw_their_own_masks_for_their_own_features_only():
    model = Dropping()
    masks = masks_of(model.model[1::2])
    train(2, model, max_steps=1)
    assert [are_alike(each) for each in masks.values()] == [False, True]


@pytest.mark.compiles
@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_compiled_ranks_draw_their_own_masks_too(backend):
    torch.compiler.reset()
    model, masks = llama(num_hidden_layers=2), []
    mlp = model.model.model.layers[0].mlp
    mlp.act_fn = nn.Dropout()
    mlp.down_proj.register_forward_pre_hook(torch.compiler.disable(lambda _, args: masks.append(args[0] == 0)))
    train(2, model, settings={"compile": {"method": "torch", "backend": backend}}, max_steps=1)
    assert model.trainer.strategy.compile_report["graphs"]
    assert not are_alike(masks[-1].flatten().tolist())


@pytest.mark.ranks(2)
def test_an_adapters_dropout_follows_its_input():
    model = with_lora(lora_dropout=0.5)
    mlp = model.model.get_base_model().model.layers[0].mlp
    masks = masks_of([mlp.up_proj.lora_dropout.default, mlp.down_proj.lora_dropout.default])
    train(2, model, max_steps=1)
    assert [are_alike(each) for each in masks.values()] == [True, False]


@pytest.mark.ranks(2)
def test_ranks_draw_their_own_masks_for_their_own_tokens():
    model = llama()
    mlp = model.model.model.layers[0].mlp
    mlp.act_fn = nn.Dropout()
    masks = masks_of([mlp.act_fn])
    parallel.train("sequence", 2, model, max_steps=1)
    assert not are_alike(masks[mlp.act_fn])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["tensor", "sequence"])
def test_recomputation_draws_the_same_masks(axis):
    def run(recomputes):
        model = llama(attention_dropout=0.5, num_hidden_layers=2)
        return parallel.train(axis, 2, model, settings={"activation_checkpointing": recomputes}, max_steps=2)

    assert_close(run(True), run(False))
