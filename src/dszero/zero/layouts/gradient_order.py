"""Orders gradient reduction. Stage 2 reduces gradients as they arrive, and mixes them up if ranks' orders differ."""

from collections.abc import Callable, Sequence

from torch import Tensor

from dszero.distributed import ranks


class GradientOrder:
    """Passes gradients to the engine in the same order on all ranks.

    An order that two consecutive backwards shared on all ranks is reused for free. Until then, ranks compare each
    bucket before reducing it. On a mismatch, the rest waits until backward ends, using memory as in stage 1.

    With experts, a rank that starts a reduction alone could deadlock with ranks that wait for its tokens. So with
    `is_paced`, gradients are reduced only at a token dispatch, which all ranks reach together.
    """

    def __init__(self, params: Sequence[Tensor], bucket: int, send: Callable[[Tensor], None], is_paced: bool) -> None:
        """`send` reduces a parameter's gradient, or zeros if it has none."""
        self._numbers = {param: number for number, param in enumerate(params)}
        self._bucket = bucket
        self._send = send
        self._is_paced = is_paced
        self._latest: tuple[int, ...] | None = None
        self._expected: list[Tensor] | None = None
        self.begin()

    def begin(self) -> None:
        self.sent: set[Tensor] = set()
        self._arrived: dict[Tensor, None] = {}
        self._waiting: list[Tensor] = []
        self._waiting_size = 0
        self._are_alike = True

    def add(self, param: Tensor) -> None:
        if param in self.sent:  # A second gradient under `parallel`. The engine checks that case.
            self._send(param)
        elif param not in self._arrived:
            self._arrived[param] = None
            if self._expected is None:
                self._waiting.append(param)
                self._waiting_size += param.numel()
                if self._waiting_size >= self._bucket and not self._is_paced:
                    self._compare_and_send()
            else:
                while len(self.sent) < len(self._expected) and self._expected[len(self.sent)] in self._arrived:
                    self._hand_over(self._expected[len(self.sent)])

    def pace(self) -> None:
        self._compare_and_send()

    def finish(self) -> None:
        """Issues the reductions that other ranks may have started. Afterwards, `sent` is the same on all ranks."""
        if self._expected is None:
            self._compare_and_send(is_last=True)
        else:
            for param in self._expected[len(self.sent) :]:
                self._hand_over(param)

    def learn(self, was_alike: bool) -> None:
        """Records this backward's order. `was_alike` is whether all ranks had the same gradients in the same order."""
        order = tuple(map(self._numbers.__getitem__, self._arrived)) if was_alike else None
        self._expected = list(self._arrived) if was_alike and order == self._latest and not self._is_paced else None
        self._latest = order

    def _compare_and_send(self, is_last: bool = False) -> None:
        waiting = self._waiting
        self._waiting = []
        self._waiting_size = 0
        if self._are_alike:
            digest = hash((is_last, *map(self._numbers.__getitem__, waiting))) // 2
            self._are_alike = ranks.are_equal(digest)
        for param in waiting if self._are_alike else ():
            self._hand_over(param)

    def _hand_over(self, param: Tensor) -> None:
        self.sent.add(param)
        self._send(param)
