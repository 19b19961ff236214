"""Hugging Face decoders need no list of layers."""

import lightning as L
import pytest
import torch

import dszero
from tests.support.decoders import Decoder, collate, texts, tiny
from tests.support.pipelines import assert_trains_as_one_device, fit_as, needs_a_device_a_rank, piped

pytestmark = needs_a_device_a_rank
FLAGS = {"data": texts(), "collate_fn": collate, "validate": True, "max_epochs": 1, "gradient_clip_val": 1.0}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "bloom"])
def test_tied_embeddings_padding_and_uneven_labels(family):
    assert_trains_as_one_device(piped(micro_batches=5), lambda: Decoder(tiny(family)), **FLAGS)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_four_stages_with_recomputation():
    settings = {"activation_checkpointing": True}
    assert_trains_as_one_device(piped(4, partition="uniform"), lambda: Decoder(tiny("llama")), settings, **FLAGS)


@pytest.mark.ranks(2)
def test_lora_and_the_models_own_checkpointing():
    from peft import LoraConfig, get_peft_model

    def make():
        model = tiny("llama")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return Decoder(get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)))

    assert_trains_as_one_device(piped(), make, **FLAGS)


@pytest.mark.ranks(2)
def test_a_routers_loss_is_refused_and_a_mixture_without_it_trains():
    assert_trains_as_one_device(piped(), lambda: Decoder(tiny("mixtral"), output_hidden_states=True), **FLAGS)
    with pytest.raises(dszero.PipelineError, match=r"A value from model.model.layers.0.mlp.*auxiliary loss"):
        fit_as(piped(), Decoder(tiny("mixtral"), output_router_logits=True), **FLAGS)


@pytest.mark.ranks(2)
def test_generate_works_in_a_hook_on_gathered_weights():
    class Sample(L.Callback):
        def on_train_end(self, trainer, module):
            with dszero.gathered(module):
                prompt = torch.tensor([[3, 4]], device=module.device)
                module.sample = module.model.generate(prompt, max_new_tokens=4, do_sample=False).tolist()

    flags = {**FLAGS, "callbacks": lambda: [Sample()]}
    actual, expected = assert_trains_as_one_device(piped(), lambda: Decoder(tiny("gpt2")), **flags)
    assert actual.sample == expected.sample
