"""The ways to shard a layer, and the kinds of layers that each applies to."""

from typing import Any

from torch import nn

from dszero.parallel.expert.plan import is_stacked
from dszero.state.spec import Placement, Replicate, Shard
from dszero.utils.modules import derives_from
from dszero.utils.patching import has_own_forward

COLUMN = "column"
ROW = "row"
SHARED = "shared"
VOCABULARY = "vocabulary"
ATTENTION = "attention"
EXPERTS = "experts"
KINDS = {
    COLUMN: "a plain nn.Linear or Conv1D, with or without LoRA",
    ROW: "a plain nn.Linear or Conv1D, with or without LoRA",
    VOCABULARY: "a plain nn.Linear, or a dense nn.Embedding without max_norm or scale_grad_by_freq",
    ATTENTION: "a plain nn.MultiheadAttention without kdim, vdim, add_bias_kv or add_zero_attn",
}
"""What each of the styles that a user may name applies to, apart from `SHARED`."""


def layers_in(module: Any, style: str) -> list[nn.Module]:
    """Returns the layers that take `style` if `module` does, or none if it cannot."""
    if style in (COLUMN, ROW) and derives_from(module, "peft.tuners.lora.layer.Linear") and not module.lora_variant:
        # The adapter's other matrix stays replicated: it sees whole activations, and gets the whole gradient.
        layers = [module.base_layer, *(module.lora_B if style == COLUMN else module.lora_A).values()]
        return layers if all(layers_in(each, style) == [each] for each in layers) else []
    return [module] if _suits(module, style) else []


def _suits(module: Any, style: str) -> bool:
    if style == SHARED:
        return True
    if has_own_forward(module) or hasattr(module, "parametrizations"):
        return False
    if style == ATTENTION:
        is_plain = type(module).forward is nn.MultiheadAttention.forward and "in_proj_weight" in module._parameters
        is_plain = is_plain and module._qkv_same_embed_dim and module.bias_k is None and not module.add_zero_attn
        return is_plain and _suits(module.out_proj, ROW)
    if style == EXPERTS:
        names = {name for name, _ in module.named_parameters()}
        is_gated = is_stacked(module) and module.has_gate and getattr(module, "is_concatenated", False)
        return (
            is_gated and module._apply_gate.__name__ == "_default_apply_gate" and names == {"gate_up_proj", "down_proj"}
        )
    if "weight" not in module._parameters:
        return False
    if isinstance(module, nn.Embedding):
        has_only_rows = len(list(module.parameters())) == 1
        return (
            style == VOCABULARY
            and has_only_rows
            and not (module.sparse or module.max_norm or module.scale_grad_by_freq)
        )
    return type(module).forward is nn.Linear.forward or (style != VOCABULARY and is_transposed(module))


def is_transposed(layer: nn.Module) -> bool:
    """Whether `layer` is GPT-2's linear layer, whose weight has a row for each input."""
    return f"{type(layer).__module__}.{type(layer).__name__}" == "transformers.pytorch_utils.Conv1D"


def weight_name(style: str) -> str:
    """Returns the name of a parameter that every layer of this style has, and that is sharded."""
    return {ATTENTION: "in_proj_weight", EXPERTS: "down_proj"}.get(style, "weight")


def placement(layer: Any, name: str, style: str | None, sections: int) -> Placement:
    """Returns the placement of the layer's parameter `name`."""
    if style == ATTENTION:
        return Shard(0, 3)
    if style == EXPERTS:
        return Shard(1 + layer.is_transposed, 2) if name == "gate_up_proj" else Shard(2 - layer.is_transposed)
    if style in (COLUMN, VOCABULARY):
        return Shard(int(name == "weight" and is_transposed(layer)), sections)
    return Shard(int(not is_transposed(layer))) if style == ROW and name == "weight" else Replicate()
