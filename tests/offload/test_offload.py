"""State on the host or on disk trains as DDP does. The tests that build native ops are slow."""

import json
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dszero
from dszero.callbacks import GradientMonitor, ShardedEMA
from dszero.zero.offload.swap import folder_problem
from tests.support import parallel
from tests.support.commands import python
from tests.support.training import (
    DDP,
    Net,
    assert_close,
    assert_trains_as,
    fit,
    hooks,
    lightning_log,
    loader,
    trainer_for,
)

ON_HOST = [(1, "cpu", "none"), (2, "cpu", "none"), (3, "cpu", "none"), (3, "none", "cpu"), (3, "cpu", "cpu")]
ON_DISK = [(3, "nvme", "none"), (3, "none", "nvme"), (3, "cpu", "nvme"), (3, "nvme", "nvme")]
every_offload = pytest.mark.parametrize(
    ("stage", "optimizer", "parameters"), [*ON_HOST, *(pytest.param(*each, marks=pytest.mark.slow) for each in ON_DISK)]
)


@pytest.fixture(scope="module")
def native_ops(tmp_path_factory):
    """A first build takes minutes, far longer than ranks get for a test, so it has a process and a limit of its own."""
    device = "torch.device('cuda' if torch.cuda.is_available() else 'cpu')"
    builds = (f"load_op({name!r}, {device})" for name in ("CPUAdamBuilder", "AsyncIOBuilder"))
    code = "; ".join(["import torch", "from dszero.zero.native import load_op", *builds])
    python("-c", code, cwd=tmp_path_factory.mktemp("build"), seconds=1500)


@pytest.fixture(autouse=True)
def native_ops_for_slow_tests(request):
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("native_ops")


class Fused(Net):
    """It needs no native build, and has a frozen weight that is large enough for a file."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.frozen = nn.Sequential(nn.Linear(53, 701), nn.Linear(701, 53).requires_grad_(False))
        self.unused = nn.Linear(3, 3)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.groups(), lr=0.01, eps=1e-2, fused=True)


def offload(optimizer, parameters, folder):
    on_disk = {"nvme_path": folder} if "nvme" in (optimizer, parameters) else {}
    no_persistence = {"deepspeed": {"zero_optimization": {"stage3_param_persistence_threshold": 100}}}
    return {
        "offload": {"optimizer": optimizer, "parameters": parameters, **on_disk},
        **(no_persistence if on_disk else {}),
    }


@pytest.mark.ranks
@every_offload
def test_training_with_accumulation_clipping_edits_and_callbacks(stage, optimizer, parameters, tmp_path):
    def edit(trainer, module, optimizer):
        weight = module.embed.weight
        dszero.tensors.update_grads(module.hidden, lambda gradient: gradient * 2, local=True)
        dszero.tensors.write(weight, "weight", dszero.tensors.read(weight, local=True) * 0.99, local=True)
        if trainer.global_step:
            moment = dszero.tensors.read(weight, "exp_avg", optimizer=optimizer)
            dszero.tensors.write(weight, "exp_avg", moment * 0.5, optimizer=optimizer)
        with dszero.gathered(module.frozen):
            module.frozen[1].weight.data.mul_(1.01)

    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "validate": True}
    callbacks = lambda: [hooks(on_before_optimizer_step=edit), ShardedEMA(0.5), GradientMonitor(1)]  # noqa: E731
    actual, expected = assert_trains_as(DDP, stage, Fused, offload(optimizer, parameters, tmp_path), callbacks, **flags)
    for name in ("val_loss", "update_ratio/total"):
        assert_close(actual.trainer.callback_metrics[name], expected.trainer.callback_metrics[name])
    dist.barrier()
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks
@every_offload
def test_half_precision_resumes_with_and_without_offload(stage, optimizer, parameters, tmp_path):
    settings, path = {**offload(optimizer, parameters, tmp_path), "checkpoint": {"format": "sharded"}}, None
    for epoch in range(3):
        model = fit(
            stage,
            Fused(epoch),
            {} if epoch == 1 else settings,
            precision="bf16-true",
            max_epochs=epoch + 1,
            ckpt_path=path,
        )
        model.trainer.save_checkpoint(path := tmp_path / f"{epoch}.ckpt", weights_only=False)
    expected = fit(stage, Fused(), precision="bf16-true", max_epochs=3)
    assert_close(*([dszero.tensors.read(param) for param in each.parameters()] for each in (model, expected)))
    assert_close(*(each.trainer.test(each, loader(stage), verbose=False) for each in (model, expected)))


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["tensor", "expert", "sequence"])
def test_on_disk_under_the_parallel_setting(axis, tmp_path):
    def look(*_):
        files.extend(path for path in tmp_path.rglob("*") if path.is_file())

    files, family = [], parallel.mixtral if axis == "expert" else parallel.llama
    settings, callbacks = offload("nvme", "nvme", tmp_path), lambda: [hooks(on_train_epoch_end=look)]
    parallel.assert_trains_right(axis, 3, lambda: family(intermediate_size=2400), 2, settings, callbacks=callbacks)
    assert files


class Decaying(Net):
    def __init__(self, kind="AdamW"):
        super().__init__()
        self.kind = kind

    def loss(self, batch):
        self.back.requires_grad_(self.global_step != 1)  # So that the step counts differ.
        return super().loss(batch)

    def configure_optimizers(self):
        optimizer = getattr(torch.optim, self.kind)(self.groups(), lr=0.01, eps=1e-2, betas=(0.8, 0.9))
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 7), "interval": "step"}]


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(("stage", "kind", "place"), [(2, "AdamW", "cpu"), (1, "Adam", "cpu"), (3, "AdamW", "nvme")])
def test_torchs_adam_runs_as_deepspeeds(stage, kind, place, tmp_path):
    with lightning_log() as lines:
        actual, expected = assert_trains_as(DDP, stage, lambda: Decaying(kind), offload(place, "none", tmp_path))
    assert dist.get_rank() or f"dszero: {kind} runs on the host as DeepSpeedCPUAdam" in lines
    states = (model.trainer.optimizers[0].state[model.back.weight] for model in (actual, expected))
    assert_close(*(state["step"] for state in states), 0)


@pytest.mark.ranks
def test_without_a_compiler_the_optimizer_runs_as_it_is_and_nvme_is_refused(tmp_path):
    with pytest.MonkeyPatch.context() as patch, lightning_log() as lines:
        patch.setenv("CXX", "absent-c++")
        assert_trains_as(DDP, 2, Decaying, offload("cpu", "none", None))
        with pytest.raises(dszero.ConfigError, match=r"no C\+\+ compiler \(absent-c\+\+\): install g\+\+"):
            fit(3, settings=offload("nvme", "none", tmp_path))
    assert sum("AdamW runs on the host as it is" in line for line in lines) == (dist.get_rank() == 0)


@pytest.mark.slow
@pytest.mark.ranks
def test_state_lies_in_files_of_the_jobs_own(tmp_path):
    def look(trainer, module):
        dist.barrier()
        weight, maps = module.embed.weight, Path("/proc/self/maps").read_text().splitlines()
        mapped = [
            [int(address, 16) for address in line.split()[0].split("-")] for line in maps if str(tmp_path) in line
        ]
        tensors = [dszero.tensors.sharded(weight, what) for what in ("weight", "exp_avg", "exp_avg_sq")]
        tensors.append(dszero.tensors.sharded(module.frozen[1].weight))
        for tensor in map(dszero.tensors.held, tensors):
            assert any(start <= tensor.data_ptr() < stop for start, stop in mapped)
        assert len(list(tmp_path.iterdir())) == dist.get_world_size() + 1
        raise dszero.ConfigError("enough")

    (tmp_path / "dszero-of-another-job").mkdir(exist_ok=True)
    with pytest.raises(dszero.ConfigError, match="enough"):
        fit(3, Fused(), offload("nvme", "nvme", tmp_path), callbacks=[hooks(on_train_epoch_end=look)])
    dist.barrier()
    assert [each.name for each in tmp_path.iterdir()] == ["dszero-of-another-job"]


@pytest.mark.slow
@pytest.mark.ranks
def test_more_swap_files_than_the_soft_limit_of_open_files(tmp_path):
    model, hard = Fused(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    model.frozen.extend(nn.Sequential(nn.Linear(53, 701), nn.Linear(701, 53)) for _ in range(10))
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 30, hard))
    assert fit(3, model, offload("nvme", "none", tmp_path), max_steps=2).global_step == 2


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.exhaustive
def test_a_build_announces_itself_and_a_stale_lock_does_not_stop_it(tmp_path):
    (tmp_path / "cpu_adam").mkdir(), (tmp_path / "cpu_adam" / "lock").touch()
    code = "import torch, dszero.zero.native as n; n.load_op('CPUAdamBuilder', torch.device('cpu')).adam_update"
    output = python("-c", code, cwd=tmp_path, env={"TORCH_EXTENSIONS_DIR": str(tmp_path)}, seconds=600)
    assert "dszero: building DeepSpeed's cpu_adam op" in output


@pytest.mark.ranks
def test_a_missing_folder_is_refused_on_every_rank(tmp_path):
    with pytest.raises(dszero.ConfigError, match="there is no such folder"):
        trainer_for(3, offload("nvme", "none", tmp_path / "absent")).fit(Net(), loader(3))


def test_a_folder_that_is_read_only_or_too_small(tmp_path):
    assert "cannot write there" in folder_problem(Path("/proc"), 1)
    assert "need 1024.0 TiB" in folder_problem(tmp_path, 2**50)
    assert not os.listdir(tmp_path)  # noqa: PTH208


def test_a_deepspeed_config_may_name_the_offload(tmp_path):
    sections = {
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
        "offload_param": {"device": "nvme", "nvme_path": "/swap"},
    }
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3, **sections}}))
    expected = dszero.OffloadConfig(optimizer="cpu", parameters="nvme", nvme_path="/swap")
    assert dszero.DSZeroStrategy(deepspeed=tmp_path / "ds.json").settings.offload == expected
    with pytest.raises(dszero.ConfigError, match=r"offload.parameters='cpu' conflicts with .*offload_param.device"):
        dszero.DSZeroStrategy(deepspeed=tmp_path / "ds.json", offload={"parameters": "cpu"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stage": 0, "offload": {"optimizer": "cpu"}}, "needs stage 1, 2 or 3, but stage=0"),
        ({"offload": {"parameters": "cpu"}}, "needs stage 3, but stage=2"),
        ({"offload": {"optimizer": "nvme", "nvme_path": "/swap"}}, "needs stage 3, but stage=2"),
        ({"stage": 3, "offload": {"optimizer": "nvme"}}, "Set offload.nvme_path"),
        ({"offload": {"nvme_path": "/swap"}}, "offload.nvme_path has no effect"),
        ({"offload": {"optimiser": "cpu"}}, "Did you mean offload.optimizer"),
        ({"offload": {"optimizer": "cpu"}, "compile": {"method": "deepcompile"}}, "does not work with DeepCompile"),
    ],
)
def test_settings_that_do_not_go_together(arguments, message):
    with pytest.raises(dszero.ConfigError, match=message):
        dszero.DSZeroStrategy(**arguments)


@pytest.mark.ranks(2)
def test_an_edit_of_a_small_weight_before_the_first_step_is_kept():
    def halve():
        return [hooks(on_train_epoch_start=lambda _, model: model.hidden.weight.data.mul_(0.5))]

    assert_trains_as(DDP, 3, Net, {"offload": {"optimizer": "cpu", "parameters": "cpu"}}, halve)
