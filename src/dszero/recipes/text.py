"""A data module that splits one text into windows of tokens."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import override

from dszero.config.keys import Kind, integer, require
from dszero.errors import ConfigError
from dszero.namespaces import LightningDataModule
from dszero.recipes.batches import ShuffledBatches

MAX_BYTES = 2**28
_FEWEST_TOKENS = 32
_SHARE = Kind("a number between 0 and 1", lambda value: isinstance(value, float) and 0 < value < 1)


class TextData(LightningDataModule):
    """Trains on the start of a UTF-8 file, and validates on its end. Without `path`, the text is Python's own help.

    Each row of a batch has `length + 1` tokens. They come from the module's `encode`, or are bytes if it has none.
    """

    def __init__(
        self, path: str | None = None, batch_size: int = 16, length: int = 64, validation_share: float = 0.1
    ) -> None:
        super().__init__()
        require(
            "data.",
            batch_size=(batch_size, integer(1)),
            length=(length, integer(1)),
            validation_share=(validation_share, _SHARE),
        )
        self.batch_size = batch_size
        self.length = length
        self.validation_share = validation_share
        self._text = "\n".join(dict.fromkeys(topics.values())) if path is None else _read(Path(str(path)).expanduser())
        self._parts: tuple[Tensor, ...] = ()

    @override
    def setup(self, stage: str) -> None:
        if self._parts:
            return
        module = self.trainer.lightning_module if self.trainer else None
        if self.length > (context := getattr(module, "context", self.length)):
            raise ConfigError(f"data.length={self.length} is more than the model's context of {context}. Lower it.")
        encode: Any = getattr(module, "encode", str.encode)
        tokens = torch.tensor(list(encode(self._text)))
        if len(tokens) < _FEWEST_TOKENS:
            raise ConfigError(f"data.path: the text has {len(tokens)} tokens. Give one with {_FEWEST_TOKENS} or more.")
        held_out = min(max(int(len(tokens) * self.validation_share), 2), len(tokens) - 2)
        self._parts = tokens[:-held_out], tokens[-held_out:]

    @override
    def train_dataloader(self) -> ShuffledBatches:
        return ShuffledBatches(self._windows(self._parts[0], overlap=4), self.batch_size, self.trainer)

    @override
    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self._windows(self._parts[1], overlap=1), self.batch_size)

    def example_batch(self) -> Tensor:
        """Returns a dummy batch, so that `dszero plan` needs no tokenizer."""
        return torch.zeros(self.batch_size, self.length + 1, dtype=torch.int64)

    def _windows(self, tokens: Tensor, overlap: int) -> Any:
        length = min(self.length, len(tokens) - 1)
        return tokens.unfold(0, length + 1, max(length // overlap, 1))


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"data.path={path}: the file is over the limit of 256 MiB. Use your own data._target_.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"data.path={path}: cannot read the file ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"data.path={path}: the text is not UTF-8. Save the file as UTF-8.") from None
