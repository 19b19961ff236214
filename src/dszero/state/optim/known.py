"""Lists the optimizer classes of which it is known, from their source, which tensors one update depends on.

A trial step cannot prove this: an optimizer may treat a tagged parameter, or a later step, differently.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dszero.utils.dtypes import master_dtype

Group = dict[str, Any]
Way = Literal["elementwise", "tensor", "replicated"]
Slots = Callable[[Group, Sequence[int]], float]
"""Maps a parameter's group and shape to the size of its state, as a multiple of the parameter in fp32."""


def _times(count: float) -> Slots:
    return lambda *_: count


def _factors(shape: Sequence[int]) -> float:
    """Returns the slots of a second moment that is factored into rows and columns."""
    return 1 / shape[-1] + 1 / shape[-2] if len(shape) > 1 else 1


def _preconditioners(shape: Sequence[int], limit: float = math.inf) -> float:
    """Returns the slots of one square matrix for each dimension up to `limit`."""
    return sum(size**2 for size in shape if size <= limit) / math.prod(shape)


def _soap(group: Group, shape: Sequence[int]) -> float:
    return 2 + 2 * _preconditioners(shape, group["max_precondition_dim"]) * (len(shape) > 1)


def _has_eps_of_mixed_dtypes(optimizer: Any) -> bool:
    """torch's Adafactor takes its default `eps` from the dtype of a group's first parameter that has a gradient."""
    groups = (group for group in optimizer.param_groups if group["eps"][0] is None)
    return any(len({master_dtype(param.dtype) for param in group["params"]}) > 1 for group in groups)


@dataclass(frozen=True)
class Known:
    """A class with the way "tensor" is stepped a bucket at a time. So its `step` must skip parameters without a
    gradient, and draw no random numbers. Beside their state, it may change only plain values of itself and its groups.
    """

    way: Way
    slots: Slots = lambda *_: 2
    couples: Callable[[Any], bool] = lambda _: False
    """Whether an instance's options rule that way out."""
    is_elementwise: Callable[[Group], bool] = lambda _: False
    """Whether a group of a per-tensor optimizer is updated element by element."""
    may_be_elementwise: bool = False
    """Whether some of its options make it element-wise, so that the user may say so."""


def _all(package: str, names: str, known: Known) -> dict[str, Known]:
    return {f"{package}.{name}": known for name in names.split()}


_MUON_WITH_ADAMW = Known(
    "tensor", lambda group, _: 1 if group["use_muon"] else 2, is_elementwise=lambda group: not group["use_muon"]
)
_CAME = Known("tensor", lambda _, shape: 1 + _factors(shape) * (1 + (len(shape) > 1)))
COUPLED = Known("replicated")

KNOWN: dict[str, Known] = {
    **_all("torch", "Adadelta Adamax NAdam RAdam Rprop", Known("elementwise")),
    **_all("torch", "Adagrad ASGD", Known("elementwise", _times(1))),
    **_all("torch", "Adam AdamW", Known("elementwise", lambda group, _: 2 + group["amsgrad"])),
    "torch.RMSprop": Known("elementwise", lambda group, _: 1 + (group["momentum"] > 0) + group["centered"]),
    "torch.SGD": Known("elementwise", lambda group, _: group["momentum"] != 0),
    "torch.Adafactor": Known("tensor", lambda _, shape: _factors(shape), _has_eps_of_mixed_dtypes),
    "torch.SparseAdam": Known("tensor"),
    "torch.Muon": Known("tensor", _times(1)),
    "torch.LBFGS": Known("replicated", lambda group, _: 2 + 2 * group["history_size"]),
    **_all("deepspeed", "DeepSpeedCPUAdam FusedAdam", Known("elementwise")),
    **_all("deepspeed", "DeepSpeedCPULion FusedLion", Known("elementwise", _times(1))),
    "dszero.MuonWithAdamW": _MUON_WITH_ADAMW,
    **_all("bitsandbytes", "Optimizer1State Optimizer2State", Known("tensor", may_be_elementwise=True)),
    **_all("bitsandbytes", "Adam8bit AdamW8bit PagedAdam8bit PagedAdamW8bit", Known("tensor", _times(0.5))),
    "came_pytorch.CAME": _CAME,
    **_all("dadaptation", "DAdaptAdaGrad DAdaptAdam DAdaptAdan DAdaptLion DAdaptSGD", COUPLED),
    "prodigyopt.Prodigy": Known("replicated", _times(4)),
    **_all("schedulefree", "AdamWScheduleFree RAdamScheduleFree", Known("elementwise")),
    "schedulefree.SGDScheduleFree": Known("elementwise", _times(1)),
    **_all("torchao", "Adam8bit AdamW8bit AdamFp8 AdamWFp8", Known("tensor", _times(0.5))),
    **_all("torchao", "Adam4bit AdamW4bit", Known("tensor", _times(0.25))),
    "transformers.Adafactor": Known("tensor", lambda group, shape: _factors(shape) + (group["beta1"] is not None)),
    **_all(
        "pytorch_optimizer",
        """A2Grad ADOPT AccSGD AdEMAMix AdaBelief AdaDelta AdaFactor AdaGO AdaMax AdaMod AdaMuon AdaNorm AdaPNM AdaShift
        AdaSmooth AdaTAM Adalite AdamC AdamG AdamP AdamWSN AggMo Aida Amos Ano ApolloDQN BCOS DiffGrad DualAdam EXAdam
        FAdam FOCUS FTRL Fromage Grams GrokFastAdamW KLSOAP KLShampoo Kate LaProp Lion MARS MSVAG Nero NorMuon NovoGrad
        PAdam PID PNM QHAdam QHM RACS RAdam Ranger SCION SGDP SGDW SM3 SPlus SRMM SWATS ScalableShampoo
        ScheduleFreeAdamW ScheduleFreeRAdam ScheduleFreeSGD SignSGD SimplifiedAdEMAMix StableAdamW TAM Tiger VSGD
        Yogi""",
        Known("tensor", may_be_elementwise=True),
    ),
    **_all("pytorch_optimizer", "Lookahead", Known("tensor", _times(1))),
    **_all("pytorch_optimizer", "OrthoGrad", Known("tensor", _times(0))),
    "pytorch_optimizer.Adan": Known(
        "tensor", _times(4), lambda each: each.defaults["max_grad_norm"] != 0, may_be_elementwise=True
    ),
    "pytorch_optimizer.CAME": _CAME,
    "pytorch_optimizer.GaLore": Known(
        "tensor", couples=lambda each: any(group.get("projection_type") == "random" for group in each.param_groups)
    ),
    "pytorch_optimizer.Lamb": Known("tensor", couples=lambda each: each.pre_norm),
    "pytorch_optimizer.LARS": Known("tensor", lambda group, _: group["momentum"] > 0),
    "pytorch_optimizer.Muon": _MUON_WITH_ADAMW,
    "pytorch_optimizer.Shampoo": Known("tensor", lambda _, shape: 1 + 2 * _preconditioners(shape)),
    "pytorch_optimizer.SOAP": Known("tensor", _soap),
    **_all(
        "pytorch_optimizer",
        """ASGD AdaGC Adai AdamS AliG AvaGrad DAdaptAdaGrad DAdaptAdam DAdaptAdan DAdaptLion DAdaptSGD Prodigy Ranger21
        SAM TRAC""",
        COUPLED,
    ),
}
"""Keyed by top-level package and class name."""

MAJOR_VERSIONS = {"pytorch_optimizer": 4}
"""Packages that change what their classes compute. Those of another major version count as unknown."""
