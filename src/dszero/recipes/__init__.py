"""The language models and the text data behind `dszero train`."""

from dszero.recipes.gpt import GPT
from dszero.recipes.hugging_face import HuggingFaceModel
from dszero.recipes.language_model import LanguageModel
from dszero.recipes.muon import MuonWithAdamW
from dszero.recipes.text import TextData

__all__ = ["GPT", "HuggingFaceModel", "LanguageModel", "MuonWithAdamW", "TextData"]
