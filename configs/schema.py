"""The strategy's settings as Hydra structured configs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class CheckpointConfig:
    """How checkpoints are written. Both formats are recognised on load, whatever is set here."""

    format: str = "full"
    """`full`: one ordinary Lightning file. `sharded`: a folder to which each rank writes its own slices."""

    async_save: bool = False
    """Write in the background, from a snapshot."""

    exclude_frozen: bool = False
    """Leave out the frozen weights that are still as the module built them."""


@dataclass(kw_only=True)
class PipelineConfig:
    """How the model is cut into stages, each of which runs on ranks of its own."""

    stages: int = 1
    """1 is no pipeline. The ranks must be a multiple of it."""

    micro_batches: int | None = None
    """Into how many parts a batch is split. By default four a stage, or one a row if the batch has fewer."""

    partition: Any = "parameters"
    """`parameters`, `uniform`, or the index of the first layer of each stage but the first."""


@dataclass(kw_only=True)
class ParallelConfig:
    """Further ways to divide a model or a batch among neighbouring ranks."""

    tensor: int = 1
    """Into how many pieces the large linear layers are cut, each on a rank of its own."""

    expert: int = 1
    """Among how many ranks the experts of each mixture-of-experts layer are divided."""
    sequence: int = 1
    """Into how many parts a Hugging Face decoder's sequences are split, each on a rank of its own."""


@dataclass(kw_only=True)
class CompileConfig:
    """Whether and how the module's blocks are compiled."""

    method: str = "none"
    """`torch`: `torch.compile`. `deepcompile`: that, with the communication inside the graphs."""

    backend: str = "inductor"
    """Or `aot_eager`, which traces the same graphs, generates no code, and needs no compiler."""

    passes: list[Any] = field(default_factory=list)
    """Further passes for DeepCompile's schedule: functions, or their dotted names."""


@dataclass(kw_only=True)
class OffloadConfig:
    """What leaves the device."""

    optimizer: str = "none"
    """`cpu`: it steps on the host, which has its state and the gradients. `nvme`: that, with the state on disk.
    `adaptive`: as much of its state as `budget` has no room for leaves, from the forward until the backward."""

    parameters: str = "none"
    """`cpu` or `nvme`: where a rank's slices of the weights lie, at stage 3."""

    nvme_path: str | None = None
    """A folder on a fast disk of each node."""

    budget: Any = None
    """The memory that a rank may use: bytes, or text such as "60GiB". By default 80% of the device."""


@dataclass(kw_only=True)
class StrategyConfig:
    """The arguments of `DSZeroStrategy`, as Hydra instantiates it."""

    _target_: str = "dszero.DSZeroStrategy"

    stage: Any = None
    """What is sharded: nothing (0), optimizer state (1), gradients too (2), weights too (3). By default 2, and 1
    with a pipeline. `auto` takes the fastest settings that fit."""

    offload: OffloadConfig = field(default_factory=OffloadConfig)

    pipeline: PipelineConfig = field(default_factory=PipelineConfig)

    parallel: ParallelConfig = field(default_factory=ParallelConfig)

    compile: CompileConfig = field(default_factory=CompileConfig)

    activation_checkpointing: Any = False
    """Recompute activations in the backward: those of the repeated blocks (True), or of the classes named."""

    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)

    gather_gradients: Any = "auto"
    """Whether `p.grad` is made whole: after every backward (True), never (False), or for the hooks that read it."""

    optimizer_sharding: str = "auto"
    """`elementwise`: each rank steps its slices. `replicated`: each steps whole tensors, and has all of the state.
    `auto` slices for the classes that are known to work element by element."""

    deepspeed: Any = None
    """Any other engine setting: a dict, or the path of a `ds_config.json`."""

    timeout: float | None = None
    """Seconds that a rank waits for the others."""

    start_method: str = "popen"
    """`fork` is for notebooks."""

    process_group_backend: str | None = None
    """By default NCCL on CUDA, and gloo on CPU."""
