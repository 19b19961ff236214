"""Lists every DeepSpeed config key, with its valid values and the stages it applies to, or why it is rejected.

DeepSpeed silently ignores misspelt keys and keys for another stage, so we check against this table.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dszero.errors import raise_problems


@dataclass(frozen=True)
class Kind:
    """A set of valid values, with its description for error messages."""

    name: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def whole(least: int, most: float = math.inf) -> Kind:
    name = f"a whole number from {least}" + ("" if most == math.inf else f" to {most}")
    return Kind(name, lambda value: _is_number(value) and value == int(value) and least <= value <= most, int)


def integer(least: int, most: float = math.inf) -> Kind:
    """Accepts only `int`, for an argument that is used unconverted. `whole` also accepts and converts `5e8`."""
    kind = whole(least, most)
    return Kind(kind.name, lambda value: type(value) is int and kind.accepts(value))


def one_of(*choices: Any) -> Kind:
    return Kind(
        "one of " + ", ".join(map(repr, choices)),
        lambda value: any(type(value) is type(choice) and value == choice for choice in choices),
    )


FLAG = Kind("true or false", lambda value: isinstance(value, bool))
AMOUNT = Kind("a number from 0", lambda value: _is_number(value) and value >= 0)
TEXT = Kind("text", lambda value: isinstance(value, str))
NAMES = Kind("a list of names", lambda value: isinstance(value, list) and all(isinstance(v, str) for v in value))
ARGUMENTS = Kind("a section of arguments", lambda value: isinstance(value, dict))
EVEN = Kind("an even number from 2", lambda value: whole(2).accepts(value) and value % 2 == 0, int)


def require(prefix: str, **settings: tuple[Any, Kind]) -> None:
    """Raises a `ConfigError` unless each setting's `Kind` accepts its value."""
    raise_problems(
        f"{prefix}{name}: {value!r} is not valid. Set it to {kind.name}."
        for name, (value, kind) in settings.items()
        if not kind.accepts(value)
    )


@dataclass(frozen=True)
class Key:
    """A setting that takes effect at `stages`. At other stages it may only have the no-op value `idle`."""

    kind: Kind
    stages: tuple[int, ...] = (0, 1, 2, 3)
    idle: Any = None
    auto: bool = False
    """Whether dszero can fill in "auto" for this key."""


@dataclass(frozen=True)
class Refused:
    """An unsupported setting. It may stay in a file as long as it has one of the no-op values in `idle`."""

    reason: str
    idle: tuple[Any, ...] = (False,)


_FLAT = (1, 2)
_SHARDED = (1, 2, 3)
_ZERO3 = (3,)
_UNSUPPORTED = Refused("dszero does not support this feature of DeepSpeed")
_OLD_OFFLOAD = Refused("use the sections offload_optimizer and offload_param, or the strategy's `offload` setting")
_PARALLEL = Refused("the strategy's `parallel` setting describes this", (False, 1))
_MASTERS = Refused("dszero keeps master weights and optimizer state in fp32")
_MONITOR = Refused("metrics go through Lightning: use Trainer(logger=...)")
_CHECKPOINT = Refused("Lightning writes the checkpoints: see the strategy's `checkpoint` setting")
_DTYPE = Refused("Trainer(precision=...) sets the types", (None, []))

ZERO3_ALIASES = {
    name: f"stage3_{name}"
    for name in (
        "prefetch_bucket_size",
        "param_persistence_threshold",
        "model_persistence_threshold",
        "max_live_parameters",
        "max_reuse_distance",
        "gather_16bit_weights_on_model_save",
        "module_granularity_threshold",
        "use_all_reduce_for_fetch_params",
        "allgather_sequential",
    )
}

_SWAPPING = "dszero swaps a sub-group at a time, and sizes the buffers itself: see sub_group_size"
_OFFLOAD = {
    "device": Key(one_of("none", "cpu", "nvme")),
    "nvme_path": Key(Kind("the path of a folder", lambda value: value is None or isinstance(value, str))),
    "pin_memory": Key(FLAG),
}
_ZERO: dict[str, Any] = {
    "stage": Key(whole(0, 3), auto=True),
    "contiguous_gradients": Key(FLAG, _SHARDED, True),
    "reduce_scatter": Key(FLAG, _SHARDED, True),
    "reduce_bucket_size": Key(whole(1), _SHARDED, 5e8, auto=True),
    "overlap_comm": Key(FLAG, _SHARDED, False),
    "allgather_partitions": Key(FLAG, _FLAT, True),
    "allgather_bucket_size": Key(EVEN, _FLAT, 5e8, auto=True),
    "use_multi_rank_bucket_allreduce": Key(FLAG, _FLAT, True),
    "round_robin_gradients": Key(FLAG, _FLAT, False),
    "parameter_alignment": Key(FLAG, _FLAT, False),
    "sub_group_size": Key(whole(1), _ZERO3, 1e9, auto=True),
    "stage3_prefetch_bucket_size": Key(whole(0), _ZERO3, 5e7, auto=True),
    "stage3_param_persistence_threshold": Key(whole(0), _ZERO3, 1e5, auto=True),
    "stage3_model_persistence_threshold": Key(whole(0), _ZERO3),
    "stage3_max_live_parameters": Key(whole(0), _ZERO3, 1e9, auto=True),
    "stage3_max_reuse_distance": Key(whole(0), _ZERO3, 1e9, auto=True),
    "stage3_module_granularity_threshold": Key(whole(0), _ZERO3, 0),
    "stage3_use_all_reduce_for_fetch_params": Key(FLAG, _ZERO3, False),
    "stage3_allgather_sequential": Key(FLAG, _ZERO3, False),
    # Either value is fine at any stage: a checkpoint always has the module's weights, full or sharded.
    "stage3_gather_16bit_weights_on_model_save": Key(FLAG, auto=True),
    "memory_efficient_linear": Key(FLAG, _ZERO3, True),
    "log_trace_cache_warnings": Key(FLAG, _ZERO3, False),
    "enable_sanity_checks": Key(FLAG, _ZERO3, False),
    "leaf_module": {name: Key(NAMES, _ZERO3, []) for name in ("classes", "names", "name_suffixes")},
    "compute_grad_norm": Refused("the engine takes no norm here: use dszero.tensors.norm"),
    "ignore_unused_parameters": Refused("unused parameters are always allowed", (True,)),
    "override_module_apply": Refused(_UNSUPPORTED.reason, (True,)),
    "load_from_fp32_weights": Refused(_CHECKPOINT.reason, (True,)),
    "zero_hpz_partition_size": Refused(_UNSUPPORTED.reason, (1,)),
    "offload_optimizer": {
        **_OFFLOAD,
        **dict.fromkeys(("pipeline_read", "pipeline_write", "fast_init"), Refused(_SWAPPING, (False, True))),
        "buffer_count": Refused(_SWAPPING, (4,)),
        "ratio": Refused("to offload a part, use offload.optimizer='adaptive'", (1,)),
        **dict.fromkeys(("super_offload", "cpuadam_cores_perc"), _UNSUPPORTED),
    },
    "offload_param": {
        **_OFFLOAD,
        "buffer_count": Refused(_SWAPPING, (5,)),
        "buffer_size": Refused(_SWAPPING, (1e8,)),
        "max_in_cpu": Refused(_SWAPPING, (0,)),
    },
    **dict.fromkeys(("cpu_offload", "cpu_offload_param", "cpu_offload_use_pin_memory"), _OLD_OFFLOAD),
    **dict.fromkeys(("zenflow", "reflow", "retain_gpu_grad_partition_until_step"), _UNSUPPORTED),
    **dict.fromkeys(
        ("elastic_checkpoint", "pipeline_loading_checkpoint", "stage3_gather_fp16_weights_on_model_save"), _CHECKPOINT
    ),
    **dict.fromkeys(
        ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"), _UNSUPPORTED
    ),
    **dict.fromkeys(("legacy_stage1", "save_muon_momentum_buffer_in_memory"), _UNSUPPORTED),
}
_ZERO.update({alias: _ZERO[name] for alias, name in ZERO3_ALIASES.items()})

KEYS: dict[str, Any] = {
    "train_batch_size": Key(whole(1), auto=True),
    "train_micro_batch_size_per_gpu": Key(whole(1), auto=True),
    "gradient_accumulation_steps": Key(whole(1), auto=True),
    "gradient_clipping": Key(AMOUNT, auto=True),
    "zero_optimization": _ZERO,
    "fp16": {
        "enabled": Key(FLAG, auto=True),
        "loss_scale": Key(AMOUNT),
        "initial_scale_power": Key(whole(0, 100)),
        "loss_scale_window": Key(whole(1)),
        "hysteresis": Key(whole(1)),
        "consecutive_hysteresis": Key(FLAG),
        "min_loss_scale": Key(whole(1)),
        "auto_cast": Refused("Trainer(precision='16-true') already casts the inputs", (False, True)),
        "fp16_master_weights_and_grads": _MASTERS,
    },
    "bf16": {
        "enabled": Key(FLAG, auto=True),
        "immediate_grad_update": _UNSUPPORTED,
        "check_grad_overflow": Refused("to skip steps that are not finite, add dszero.callbacks.OverflowMonitor"),
        "bf16_master_weights_and_grads": _MASTERS,
        "bf16_optimizer_states": _MASTERS,
    },
    "optimizer": {"type": Key(TEXT), "params": Key(ARGUMENTS), "legacy_fusion": _UNSUPPORTED},
    "scheduler": {"type": Key(TEXT), "params": Key(ARGUMENTS)},
    "data_types": {
        "grad_accum_dtype": Key(one_of("fp32", None)),
        **dict.fromkeys(("param_dtype", "buffer_dtype", "keep_in_fp32_modules"), _DTYPE),
    },
    "communication_data_type": Key(one_of("fp32", "fp16", "bf16", None)),
    "prescale_gradients": Key(FLAG, (0,), False),
    "gradient_predivide_factor": Key(Kind("a number above 0", lambda v: _is_number(v) and v > 0), (0,), 1),
    "steps_per_print": Key(whole(1)),
    "wall_clock_breakdown": Key(FLAG),
    "memory_breakdown": Key(FLAG),
    "dump_state": Key(FLAG),
    "disable_python_gc": Key(FLAG),
    "log_level": Key(one_of("DEBUG", "INFO", "WARNING", "ERROR", "debug", "info", "warning", "error")),
    "comms_logger": {
        **dict.fromkeys(("enabled", "verbose", "prof_all", "debug"), Key(FLAG)),
        "prof_ops": Key(NAMES),
    },
    "zero_allow_untested_optimizer": Refused("dszero takes any optimizer: see optimizer_sharding", (True,)),
    "zero_force_ds_cpu_optimizer": Refused("dszero uses DeepSpeedCPUAdam where it helps", (False, True)),
    "managed_gradient_accumulation": Refused("the Trainer owns accumulation", (True,)),
    "gradient_allreduce_op": Refused("gradients are averaged, as under DDP", ("mean",)),
    "dataloader_drop_last": Refused("the data loader owns its batches: use DataLoader(drop_last=...)"),
    "torch_autocast": Refused("the Trainer owns autocast: use Trainer(precision='bf16-mixed') or '16-mixed'"),
    "amp": Refused("the Trainer owns autocast: use Trainer(precision='16-mixed')"),
    "activation_checkpointing": Refused("it acts only on DeepSpeed's own checkpoint(): use the strategy's setting"),
    "flops_profiler": Refused("use Trainer(profiler=...) or Lightning's ThroughputMonitor"),
    "aio": {
        **dict.fromkeys(("block_size", "queue_depth", "intra_op_parallelism"), Key(whole(1))),
        **dict.fromkeys(("single_submit", "overlap_events"), Key(FLAG)),
        "thread_count": Refused("DeepSpeed now calls it intra_op_parallelism", (1,)),
        "use_gds": _UNSUPPORTED,
    },
    **dict.fromkeys(("tensorboard", "wandb", "comet", "csv_monitor"), _MONITOR),
    **dict.fromkeys(("checkpoint", "datastates", "nebula"), _CHECKPOINT),
    "pipeline": Refused("the strategy's `pipeline` setting describes the pipeline", (False, 1)),
    **dict.fromkeys(("tensor_parallel", "expert_parallel", "sequence_parallel_size"), _PARALLEL),
    "compile": Refused("the strategy's `compile` setting describes compilation"),
    **dict.fromkeys(("autotuning", "hybrid_engine", "data_efficiency", "elasticity"), _UNSUPPORTED),
    **dict.fromkeys(("quantization", "weight_quantization", "compression_training", "timers"), _UNSUPPORTED),
    **dict.fromkeys(("sparse_gradients", "sparse_attention", "disable_allgather", "curriculum_learning"), _UNSUPPORTED),
}
