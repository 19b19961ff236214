"""Fine-tunes a pretrained causal language model."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from dszero.config.keys import TEXT, require
from dszero.errors import ConfigError
from dszero.recipes.language_model import LanguageModel


class HuggingFaceModel(LanguageModel):
    """Fine-tunes the model `name`, which is a Hugging Face Hub ID or a local folder."""

    def __init__(self, name: str, lr: float = 5e-5, weight_decay: float = 0.01) -> None:
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        require("model.", name=(name, TEXT))
        self.name = name
        self.context = getattr(self._load("AutoConfig"), "max_position_embeddings", sys.maxsize)

    @override
    def configure_model(self) -> None:
        """Loads the model in this hook, so that no rank holds all of a model that will be sharded."""
        if not hasattr(self, "model"):
            self.model = self._load("AutoModelForCausalLM", dtype=torch.float32).train()

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    def _load(self, kind: str, **options: Any) -> Any:
        try:
            import transformers
        except ImportError:
            raise ConfigError("model=hf needs transformers. Install dszero with its `hf` extra.") from None
        try:
            return getattr(transformers, kind).from_pretrained(self.name, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise ConfigError(f"model.name={self.name}: cannot load it. {str(error).splitlines()[0]}") from None

    @override
    def embeddings(self) -> set[Tensor]:
        head = self.model.get_output_embeddings()
        return super().embeddings() | set(head.parameters() if head else ())

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits

    @override
    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, verbose=False)

    @override
    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
