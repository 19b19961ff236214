"""Fine-tunes a pretrained causal language model."""

import sys

import torch
from torch import Tensor
from typing_extensions import override

from dszero.config.keys import TEXT, require
from dszero.errors import ConfigError
from dszero.recipes.language_model import LanguageModel


class HuggingFaceModel(LanguageModel):
    """`name` is a model on the Hugging Face Hub, or a folder."""

    def __init__(self, name: str, lr: float = 5e-5, weight_decay: float = 0.01) -> None:
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        require("model.", name=(name, TEXT))
        try:
            from transformers import AutoModelForCausalLM, AutoTokenizer
        except ImportError:
            raise ConfigError("model=hf needs transformers. Install dszero with its `hf` extra.") from None
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.model = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False
            ).train()
        except (OSError, ValueError) as error:
            raise ConfigError(f"model.name={name}: cannot load it. {str(error).splitlines()[0]}") from None
        self.context = getattr(self.model.config, "max_position_embeddings", sys.maxsize)

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits

    @override
    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, verbose=False)

    @override
    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
