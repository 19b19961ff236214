"""One optimizer for a whole model: torch's Muon for the hidden matrices, and its AdamW for the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from dszero.errors import ConfigError
from dszero.utils.patching import all_replaced


class MuonWithAdamW(Optimizer):
    """Steps the groups with `use_muon=True` by Muon, and the others by AdamW.

    Muon's update is scaled to the size of AdamW's, so one learning rate and weight decay serve both.
    """

    def __init__(
        self,
        params: list[dict[str, Any]],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise ConfigError(f"Muon needs torch 2.9 or later, and this is {torch.__version__}. Upgrade torch.")
        self._muon = torch.optim.Muon(
            [{"params": []}], lr, weight_decay, momentum, ns_steps=ns_steps, adjust_lr_fn="match_rms_adamw"
        )
        self._adamw = torch.optim.AdamW([{"params": []}], lr, (betas[0], betas[1]), eps, weight_decay)
        super().__init__(params, {"use_muon": False})

    def _inner(self, group: dict[str, Any]) -> Optimizer:
        return self._muon if group.get("use_muon") else self._adamw

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group({**self._inner(param_group).defaults, **param_group})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            with all_replaced(inner := self._inner(group), param_groups=[group], state=self.state):
                inner.step()
        return loss
