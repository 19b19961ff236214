"""What the benchmark measures of the planner and of sharded construction, on each rank."""

import gc

import lightning as L
import torch
import torch.distributed as dist

import dszero
from dszero.recipes import GPT
from tests.benchmarks.measures import SIZES, Peak, is_emulated, keep_no_freed_blocks, on_gpu
from tests.support.decoders import Decoder, tiny
from tests.support.memory import LiveBytes
from tests.support.training import fit, hooks, trainer_for

LLAMAS = {
    "12M": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "vocab_size": 12_000},
    "120M": {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 30_000},
}


class Llama(Decoder):
    def __init__(self, size):
        super().__init__(tiny("llama", **LLAMAS[size], tie_word_embeddings=False))

    def training_step(self, batch):
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss


class Mixtral(Llama):
    """Of about the same size, with eight experts a layer."""

    def __init__(self, size):
        sizes = LLAMAS[size] | {"intermediate_size": LLAMAS[size]["hidden_size"], "num_local_experts": 8}
        sizes |= {"num_hidden_layers": sizes["num_hidden_layers"] // 2}
        Decoder.__init__(self, tiny("mixtral", **sizes, tie_word_embeddings=False))


FAMILIES = {"GPT": lambda size: GPT(**SIZES[size], context=128), "Llama": Llama}


def predicted_and_measured(make, stage, precision, shape=(4, 128), settings=None):
    """Each as the bytes of state, and the peak of live tensors in the second step."""
    gc.collect()
    data, live, measured = torch.randint(256, (2, *shape)), LiveBytes(), {}
    options = {"devices": dist.get_world_size(), "precision": precision, "device_memory": "1TB" if on_gpu() else None}
    arguments = {"stage": stage, **(settings or {})}
    options["parallel"] = arguments.pop("parallel", None)
    (predicted,) = (
        each for each in dszero.plan(make(), data[0], **options).candidates if each.choice.arguments() == arguments
    )

    def start(trainer, module, *_):
        live.peak, whole = 0, {}
        for param in module.parameters() if stage == 1 else ():  # Its gradients are whole until backward ends.
            param.register_post_accumulate_grad_hook(lambda each: whole.update({each: each.grad.nbytes}))
        measured.update(whole=whole)

    def end(trainer, module, *_):
        held = dszero.tensors.state_bytes(module, trainer.optimizers)
        held["gradients"] = max(held["gradients"], sum(measured["whole"].values()))
        measured.update(state=sum(held.values()), peak=live.peak)

    gc.collect()
    with live:
        callback = hooks(on_train_batch_start=start, on_train_batch_end=end)
        fit(
            stage,
            make(),
            settings,
            data=data,
            precision=precision,
            max_epochs=1,
            limit_val_batches=0,
            callbacks=[callback],
        )
    state = predicted.weights + predicted.gradients + predicted.optimizer
    return (state, predicted.device), (measured["state"], measured["peak"])


def accuracy(family, size, stage, precision):
    shape = (1, 16 if size == "120M" else 128) if is_emulated(precision) else (4, 128)
    return predicted_and_measured(lambda: FAMILIES[family](size), stage, precision, shape)


class Large(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def configure_model(self):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(self.folder) if self.folder else large()


def large():
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 18, "vocab_size": 16_000}
    return tiny("llama", **sizes, num_attention_heads=12, num_key_value_heads=4, tie_word_embeddings=False)


def save_large(folder):
    if dist.get_rank() == 0:
        large().save_pretrained(folder)


def construction_peak(folder):
    """Over the model's weights: the peak above the idle process, until the model is built and partitioned."""
    tiny("llama")  # The imports belong to the idle process.
    gc.collect()
    keep_no_freed_blocks()
    model, results = Large(folder), []

    def look(*_):
        results.append((peak.bytes - peak.idle) / sum(4 * dszero.tensors.shape(p).numel() for p in model.parameters()))

    model.predict_step = lambda batch: None
    with Peak() as peak:
        trainer_for(3, callbacks=[hooks(on_predict_start=look)]).predict(model, [torch.zeros(1)])
    return results[0]
