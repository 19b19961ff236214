"""Fabric loops under dszero, against the same loops under Fabric's DDP."""

import copy
import importlib
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dszero
from tests.support.ranks import devices
from tests.support.training import DDP, WIDTH, WORDS, Net, assert_close, both_formats, every_stage, loader
from tests.trainer.test_unusual_steps import ALL_PARTITIONED

pytestmark = [pytest.mark.ranks]


@contextmanager
def launched(stage, package="lightning.fabric", settings=None, **flags):
    lightning = importlib.import_module(package)
    options = {"parallel_devices": devices(dist.get_world_size())}
    if stage == DDP:
        strategy = lightning.strategies.DDPStrategy(find_unused_parameters=True, **options)
    else:
        settings = {**(ALL_PARTITIONED if stage == 3 else {}), **(settings or {})}
        strategy = dszero.fabric.DSZeroStrategy(stage=stage, **options, **settings)
    fabric = lightning.Fabric(strategy=strategy, devices=1, **flags)
    fabric.launch()
    try:
        yield fabric
    finally:
        strategy.teardown()


def batches(fabric, count=4):
    return fabric.setup_dataloaders(loader(None, count))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def set_up(fabric, seed=0):
    model = Net(seed)
    return fabric.setup(model, model.configure_optimizers())


def train(fabric, model, optimizer):
    for batch in batches(fabric):
        fabric.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()


def plain(fabric):
    model, optimizer = set_up(fabric, seed=dist.get_rank())
    train(fabric, model, optimizer)
    return model.state_dict()


def accumulating(fabric):
    model, optimizer = set_up(fabric)
    norms = []
    for index, batch in enumerate(batches(fabric, 6)):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss_of(model, batch) / 2)
        if index % 2:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5, norm_type=index if index < 5 else "inf"))
            fabric.clip_gradients(model, optimizer, clip_val=0.01)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict(), [norm / max(norms) for norm in norms]


def with_torchs_tools(fabric):
    """Clips with torch, adds a penalty outside the forward, and follows a schedule."""
    model = fabric.setup_module(Net())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for batch in batches(fabric):
        penalty = sum(param.square().sum() for param in model.parameters())
        fabric.backward(loss_of(model, batch) + 1e-3 * penalty + model.hidden.weight.norm())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
    return model.state_dict()


def adversarial(fabric):
    """Two models with an optimizer each, and a frozen third that is set up in mid-run."""
    generator, of_generator = set_up(fabric)
    critic = nn.Sequential(nn.Linear(WORDS, 128), nn.BatchNorm1d(128), nn.Tanh(), nn.Linear(128, 1))
    critic, of_critic = fabric.setup(critic, torch.optim.SGD(critic.parameters(), lr=0.01, momentum=0.9))
    teacher = None
    for index, batch in enumerate(batches(fabric)):
        fake = generator(batch[0])
        of_critic.zero_grad()
        fabric.backward(F.softplus(critic(fake.detach())).mean())
        of_critic.step()
        of_generator.zero_grad()
        loss = F.softplus(-critic(fake)).mean() + (0 if teacher is None else F.mse_loss(fake, teacher(batch[0])))
        fabric.backward(loss)
        if index == 1:
            teacher = Net(1).requires_grad_(False)
            teacher = (
                fabric.to_device(teacher) if type(fabric.strategy).__name__ == "DDPStrategy" else fabric.setup(teacher)
            )
        of_generator.step()
    return generator.state_dict(), critic.state_dict()


def evaluating(fabric):
    model, optimizer = set_up(fabric)
    train(fabric, model, optimizer)
    average = copy.deepcopy(model.module)
    losses = []
    for _ in range(2):
        with torch.no_grad():
            losses += [fabric.all_reduce(loss_of(model, batch)) for batch in batches(fabric, 2)]
        train(fabric, model, optimizer)
        torch._foreach_lerp_([p.data for p in average.parameters()], [p.data for p in model.parameters()], 0.5)
    return model.state_dict(), average.state_dict(), losses


def built_in_shards(fabric):
    with fabric.init_module():
        model = Net()
        model.back = nn.Sequential(nn.Linear(53, 400), nn.Linear(400, 400), nn.Linear(400, WIDTH))
    if getattr(fabric.strategy, "settings", None) and fabric.strategy.settings.stage == 3:
        assert dszero.tensors.held(model.embed.weight.data).numel() < WORDS * WIDTH
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    train(fabric, model, optimizer)
    return model.state_dict()


def with_a_closure(fabric):
    model = Net()
    model, optimizer = fabric.setup(model, torch.optim.LBFGS(model.hidden.parameters(), lr=0.1, max_iter=2))
    for batch in batches(fabric, 2):

        def closure(batch=batch):
            model.zero_grad()
            fabric.backward(loss := loss_of(model, batch))
            return fabric.all_reduce(loss.detach())

        optimizer.step(closure)
    return model.state_dict()


def through_a_method(fabric):
    model, optimizer = set_up(fabric)
    for index, batch in enumerate(batches(fabric)):
        fabric.backward(model.training_step(batch, index))
        optimizer.step()
    return model.state_dict()


def compiled(fabric):
    model = Net()
    model, optimizer = fabric.setup(torch.compile(model, backend="aot_eager"), model.configure_optimizers())
    train(fabric, model, optimizer)
    return model.state_dict()


LOOPS = [
    plain,
    accumulating,
    with_torchs_tools,
    adversarial,
    evaluating,
    built_in_shards,
    with_a_closure,
    through_a_method,
]


def result_of(loop, stage, **options):
    with launched(stage, **options) as fabric:
        return copy.deepcopy(loop(fabric))


@every_stage
@pytest.mark.parametrize("loop", [*LOOPS, pytest.param(compiled, marks=pytest.mark.compiles)])
def test_a_loop_trains_as_under_ddp(loop, stage):
    assert_close(result_of(loop, stage), result_of(loop, DDP))


def test_the_standalone_package():
    assert_close(result_of(accumulating, 3, package="lightning_fabric"), result_of(accumulating, DDP))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 2e-2), ("64-true", 1e-6)])
def test_precision(stage, precision, tolerance):
    assert_close(result_of(plain, stage, precision=precision), result_of(plain, DDP, precision=precision), tolerance)


def saving(stage, path, **options):
    with launched(stage, **options) as fabric:
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer)
        fabric.save(path, {"model": model, "optimizer": optimizer, "step": 4, "extra": torch.ones(2)})
        train(fabric, model, optimizer)
        return copy.deepcopy(model.state_dict())


def resuming(stage, path, **options):
    with launched(stage, **options) as fabric:
        model, optimizer = set_up(fabric, seed=1)
        state = {"model": model, "optimizer": optimizer, "step": 0}
        assert_close(fabric.load(path, state), {"extra": torch.ones(2)})
        assert state["step"] == 4
        train(fabric, model, optimizer)
        return copy.deepcopy(model.state_dict())


@every_stage
def test_the_file_is_the_one_that_ddp_writes(stage, tmp_path):
    saving(stage, tmp_path / "ours.pt")
    expected = saving(DDP, tmp_path / "ddp.pt")
    ours, ddps = (torch.load(tmp_path / name, map_location="cpu") for name in ("ours.pt", "ddp.pt"))
    assert ours["optimizer"].pop("param_groups") == ddps["optimizer"].pop("param_groups")
    assert_close(ours, ddps)
    assert_close(resuming(stage, tmp_path / "ddp.pt"), expected)


@both_formats
@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "16-true"])
@pytest.mark.parametrize("in_background", [False, True])
def test_a_run_resumes_exactly(format, precision, in_background, tmp_path):
    options = {"precision": precision, "settings": {"checkpoint": {"format": format, "async_save": in_background}}}
    if precision == "16-true":  # Fabric saves no loss scale.
        options["settings"]["deepspeed"] = {"fp16": {"loss_scale": 128}}
    expected = saving(3, tmp_path / "saved", **options)
    assert_close(resuming(3, tmp_path / "saved", **options), expected, 0)


def test_a_filter_and_a_raw_load(tmp_path):
    with launched(3) as fabric:
        model, _ = set_up(fabric)
        fabric.save(tmp_path / "some.pt", {"model": model}, filter={"model": lambda name, _: "hidden" in name})
        assert set(torch.load(tmp_path / "some.pt", "cpu")["model"]) == {"hidden.weight", "hidden.bias"}
        model(next(iter(batches(fabric)))[0])
        torch.save(Net(5).state_dict(), path := tmp_path / f"{fabric.global_rank}.pt")
        fabric.load_raw(path, model)
        assert_close(copy.deepcopy(model.state_dict()), Net(5), 0)


def test_settings_that_need_a_trainer_are_refused():
    with pytest.raises(dszero.ConfigError, match="stage='auto' needs a Trainer"):
        dszero.fabric.DSZeroStrategy(stage="auto")
