"""One rank of `dszero doctor --train`: trains a tiny model with each given feature, and compares it with DDP."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from dszero.frontends.trainer.strategy import DSZeroStrategy
from dszero.namespaces import LightningModule, Trainer, seed_everything
from dszero.recipes import GPT
from dszero.verification.verify import verify

_WORDS = 256
_TOKENS = 16
_STEPS = 3
CAUSE = "dszero doctor: "
"""Prefix of the output line that reports a rank's error."""
_TOLERANCE = 1e-5
_QUIET: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
_SMALL_LOSS_SCALE = {"fp16": {"initial_scale_power": 6}}


class _Decoder(GPT):
    def __init__(self) -> None:
        super().__init__(layers=2, width=64, heads=4, context=_TOKENS)

    def configure_optimizers(self) -> Any:
        # A large eps makes the update depend on the gradient's scale.
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-2)


class _Plain(_Decoder):
    """Uses SGD, which needs no native op for offload and keeps no squared gradients to underflow in DDP's fp16."""

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)


class _Factored(_Decoder):
    def configure_optimizers(self) -> Any:
        return torch.optim.Adafactor(self.parameters(), eps=(1e-3, 1e-3))


class _Mixture(LightningModule):
    def __init__(self) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = AutoConfig.for_model("mixtral", vocab_size=_WORDS, num_hidden_layers=2, num_local_experts=4, **sizes)
        self.model = AutoModelForCausalLM.from_config(config)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(input_ids=batch[:, :-1], labels=batch[:, :-1], use_cache=False).loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-2)


@dataclass(frozen=True)
class Feature:
    settings: dict[str, Any]
    precision: str = "32-true"
    model: Callable[[], LightningModule] = _Decoder
    needs: set[str] = field(default_factory=set)
    """Requirements, out of "2 ranks", "a GPU", "transformers", and the names of native op builders."""


def _stage_3(**settings: Any) -> dict[str, Any]:
    return {"stage": 3, "deepspeed": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}, **settings}


def features(on_gpu: bool, folder: str) -> dict[str, Feature]:
    """Returns the features to test, with the slowest last in case time runs out."""
    shared = {"2 ranks"}
    backend = "inductor" if on_gpu else "aot_eager"
    deep = {"method": "deepcompile", "backend": "aot_eager"}
    native = {"DeepCompileBuilder"} if on_gpu else set()
    on_disk = {"optimizer": "nvme", "parameters": "nvme", "nvme_path": folder}
    return {
        **{f"stage {stage}": Feature({"stage": stage}) for stage in range(3)},
        "stage 3": Feature(_stage_3()),
        "bf16-mixed": Feature({}, "bf16-mixed"),
        "16-mixed": Feature({}, "16-mixed", needs={"a GPU"}),
        "bf16-true": Feature(_stage_3(), "bf16-true"),
        "16-true": Feature({"deepspeed": _SMALL_LOSS_SCALE}, "16-true", _Plain),
        "activation checkpointing": Feature(_stage_3(activation_checkpointing=True)),
        "replicated optimizer": Feature(_stage_3(), model=_Factored),
        "full checkpoint": Feature(_stage_3(checkpoint={"format": "full"})),
        "sharded checkpoint": Feature(_stage_3(checkpoint={"format": "sharded", "async_save": True})),
        "optimizer offload": Feature({"offload": {"optimizer": "cpu"}}, model=_Plain),
        "Adam on the host": Feature({"offload": {"optimizer": "cpu"}}, needs={"CPUAdamBuilder"}),
        "parameter offload": Feature(_stage_3(offload={"optimizer": "cpu", "parameters": "cpu"}), model=_Plain),
        "nvme offload": Feature(_stage_3(offload=on_disk), model=_Plain, needs={"AsyncIOBuilder"}),
        "pipeline": Feature({"pipeline": {"stages": 2, "micro_batches": 2}}, needs=shared),
        "tensor parallelism": Feature({"parallel": {"tensor": 2}}, needs=shared),
        "expert parallelism": Feature({"parallel": {"expert": 2}}, model=_Mixture, needs={*shared, "transformers"}),
        "sequence parallelism": Feature({"parallel": {"sequence": 2}}, model=_Mixture, needs={*shared, "transformers"}),
        "DeepCompile": Feature({"stage": 3, "compile": deep}, needs=native),
        "adaptive offload": Feature({"compile": deep, "offload": {"optimizer": "adaptive"}}, needs=native),
        "torch.compile": Feature({"compile": {"method": "torch", "backend": backend}}),
    }


def _loader() -> DataLoader[Any]:
    tokens = torch.randint(_WORDS, (64, _TOKENS + 1), generator=torch.Generator().manual_seed(0))
    return DataLoader(tokens, batch_size=4)  # type: ignore[arg-type]


def _compare(feature: Feature, flags: dict[str, Any], path: Path) -> tuple[bool, str]:
    flags = {**flags, "precision": feature.precision, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    if "checkpoint" in feature.settings:
        error = _error_after_resuming(feature, flags, path)
        return error <= _TOLERANCE, f"weights within {error:.0e} after resuming at stage 2"
    result = verify(feature.model, _loader, strategy=DSZeroStrategy(**feature.settings), steps=_STEPS, **flags)
    return result.agrees, f"weights within {result.errors['weight']:.0e}" if result else str(result).rpartition("\n")[2]


def _error_after_resuming(feature: Feature, flags: dict[str, Any], path: Path) -> float:
    def fit(strategy: Any, epochs: int, start: Path | None = None) -> Trainer:
        seed_everything(0, verbose=False)
        trainer = Trainer(strategy=strategy, max_epochs=epochs, limit_train_batches=2, **_QUIET, **flags)
        trainer.fit(feature.model(), _loader(), ckpt_path=start)
        return trainer

    fit(DSZeroStrategy(**feature.settings), 1).save_checkpoint(path)
    resumed, expected = (each.lightning_module.parameters() for each in (fit("dszero", 2, path), fit("ddp", 2)))
    return float(torch.cat([(a - b).flatten() for a, b in zip(resumed, expected, strict=True)]).detach().abs().max())


def train(names: list[str], device_type: str, folder: str) -> None:
    """Tests the named features. Every rank must call this. Rank 0 prints one line of JSON per feature."""
    known = features(device_type == "cuda", folder)
    flags = {"accelerator": device_type, "devices": dist.get_world_size()}
    for number, name in enumerate(names):
        try:
            result = _compare(known[name], flags, Path(folder) / f"{number}.ckpt")
        except Exception as error:
            print(f"{CAUSE}{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
            raise
        if dist.get_rank() == 0:
            print(f"\n{json.dumps([name, *result])}", flush=True)


def main() -> None:
    device_type, count, folder, *names = sys.argv[1:]
    rank = int(os.environ["LOCAL_RANK"])
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(minutes=2), int(count), rank)
    train(names, device_type, folder)
    os._exit(0)  # No collective op remains, so skip the teardown.
