"""LoRA at stage 3, with checkpoints that hold only the adapter.

`python examples/lora.py distilbert/distilgpt2` fine-tunes that model. Without a name, a tiny random GPT-2 stands in.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import peft
import torch
import transformers
from torch.utils.data import DataLoader

import dszero


class LoRA(L.LightningModule):
    def __init__(self, base: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
        self.losses: list[float] = []

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.model(tokens, labels=tokens).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    text = topics["types"]
    if len(sys.argv) > 1:
        base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode(text, verbose=False)
    else:
        config = transformers.GPT2Config(
            vocab_size=256, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
        )
        base, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())

    model = LoRA(base)
    strategy = dszero.DSZeroStrategy(stage=3, checkpoint={"exclude_frozen": True})
    trainer = L.Trainer(strategy=strategy, devices=torch.cuda.device_count() or 2, max_steps=15, logger=False)
    trainer.fit(model, DataLoader(torch.tensor(tokens).unfold(0, 64, 64), batch_size=2))
    path = Path("checkpoints/adapter.ckpt")
    trainer.save_checkpoint(path, weights_only=False)
    trainer.print(f"Loss: {model.losses[0]:.2f} before, {model.losses[-1]:.2f} after")
    trainer.print(f"{path} takes {path.stat().st_size / 1e6:.1f} MB. For peft: dszero checkpoint export {path} adapter")
