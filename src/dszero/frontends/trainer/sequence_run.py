"""A run in which the ranks that share a batch each take a part of its sequences."""

from collections.abc import Iterator

from typing_extensions import override

from dszero.frontends.trainer.shared_run import SharedRun
from dszero.parallel.sequence.attention import Attention
from dszero.parallel.sequence.decoder import SplitDecoder, decoders_in, sequence_problems
from dszero.zero import runtime


class SequenceRun(SharedRun):
    @override
    def _model_problems(self) -> Iterator[str]:
        yield from sequence_problems(self.module, self.dims)
        yield from super()._model_problems()

    @override
    def _wrap_modules(self) -> None:
        with runtime.starting(self.device, {}):  # Ulysses communicates through DeepSpeed, also with no engine.
            attention = Attention(group := self.dims.group("sp"))
        decoders = decoders_in(self.module)
        for implementation in {model.config.get_text_config()._attn_implementation for model in decoders}:
            self._while_running.enter_context(attention.serving(implementation))
        for model in decoders:
            split = SplitDecoder(model, group, attention, lambda: self.view.in_step)
            self._while_running.enter_context(split.splitting())
        super()._wrap_modules()
