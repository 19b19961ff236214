"""A Hugging Face decoder on pipeline, tensor and data parallelism at once. `decoder_3d.sbatch` runs it under SLURM.

`python examples/decoder_3d.py` trains a tiny random Llama on 8 ranks: 2 stages x 2 tensor-parallel x 2 data-parallel.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

import dszero

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}


class Decoder(L.LightningModule):
    """Nothing in it is particular to dszero."""

    def __init__(self, name: str | None, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = None
        self.losses: list[float] = []

    def configure_model(self) -> None:  # Built here, it is never whole on a rank.
        if self.model is None and self.hparams.name:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(self.hparams.name, dtype=torch.float32)
        elif self.model is None:
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **TINY))
        self.model.train()

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def on_train_batch_end(self, outputs: dict, *_: object) -> None:
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or a folder, for from_pretrained")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--lr", type=float, default=3e-3)
    for name, default in {"nodes": 1, "devices": 8, "stages": 2, "tensor": 2, "length": 32, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    L.seed_everything(0)
    text = args.text.read_text(encoding="utf-8-sig") if args.text else topics["types"]
    if args.model:
        tokens = transformers.AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False)
    else:
        tokens = list(text.encode())
    # The pipeline splits a batch into micro-batches, so it needs several rows for each stage.
    loader = DataLoader(torch.tensor(tokens).unfold(0, args.length, args.length), batch_size=4 * args.stages)

    strategy = dszero.DSZeroStrategy(
        pipeline={"stages": args.stages, "schedule": "interleaved"},
        parallel={"tensor": args.tensor},  # The remaining ranks are data-parallel, at ZeRO stage 1.
        activation_checkpointing=True,
        checkpoint={"format": "sharded"},
    )
    trainer = L.Trainer(
        strategy=strategy,
        num_nodes=args.nodes,
        devices=args.devices,
        precision=args.precision,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        logger=False,
    )
    trainer.fit(model := Decoder(args.model, args.lr), loader)
    trainer.print(f"Loss: {model.losses[0]:.2f} before, {model.losses[-1]:.2f} after")
