"""Answers the arguments of Lightning's own strategies with the setting to use. `docs/moving.md` has the same table."""


def _same_keys(section: str, *names: str) -> dict[str, str]:
    return {name: f"Use deepspeed={{{section!r}: {{{name!r}: ...}}}}." for name in names}


def _alike(advice: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, advice)


ADVICE = {
    "find_unused_parameters": "dszero always allows unused parameters. Remove it.",
    **_alike(
        "It tunes DDP's own reducer. Remove it.",
        "bucket_cap_mb", "gradient_as_bucket_view", "static_graph",
    ),
    "config": "Pass a DeepSpeed config as deepspeed=...",
    "zero_optimization": "Remove it. For False, use stage=0.",
    **_alike(
        "Use offload.optimizer, as in offload={'optimizer': 'cpu'} or 'nvme'.",
        "offload_optimizer", "offload_optimizer_device",
    ),
    **_alike(
        "Use offload.parameters, as in offload={'parameters': 'cpu'} or 'nvme'.",
        "offload_parameters", "offload_params_device", "remote_device",
    ),
    "nvme_path": "Use offload.nvme_path, as in offload={'nvme_path': ...}.",
    "pin_memory": "Use zero_optimization.offload_optimizer.pin_memory or .offload_param.pin_memory, in deepspeed=...",
    **_alike(
        "Remove it. The buffers follow zero_optimization.sub_group_size, in deepspeed=...",
        "params_buffer_count", "params_buffer_size", "max_in_cpu", "optimizer_buffer_count",
    ),
    **_same_keys("aio", "block_size", "queue_depth", "single_submit", "overlap_events"),
    "thread_count": "Use deepspeed={'aio': {'intra_op_parallelism': ...}}.",
    **_same_keys(
        "zero_optimization",
        "sub_group_size", "contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter",
        "allgather_bucket_size", "reduce_bucket_size",
    ),
    **_same_keys("fp16", "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"),
    **_alike(
        "Remove it, and use activation_checkpointing.",
        "partition_activations", "cpu_checkpointing", "contiguous_memory_optimization",
        "synchronize_checkpoint_boundary",
    ),
    "exclude_frozen_parameters": "Use checkpoint.exclude_frozen, as in checkpoint={'exclude_frozen': True}.",
    "logging_level": "Use deepspeed={'log_level': 'INFO'}.",
    **_alike(
        "Remove it. dszero finds this out itself.",
        "load_full_weights", "logging_batch_size_per_gpu", "zero_allow_untested_optimizer",
    ),
}  # fmt: skip
