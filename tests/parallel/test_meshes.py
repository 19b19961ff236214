"""Several axes at once."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchmetrics import SumMetric

import dszero
from dszero.callbacks import GradientMonitor, ShardedEMA
from dszero.recipes import GPT
from tests.support import meshes, oracles
from tests.support.meshes import on
from tests.support.pipelines import Stack, assert_trains_as_one_device, needs_a_device_a_rank, piped
from tests.support.ranks import RankFailure
from tests.support.training import ALONE, DDP, assert_close, hooks
from tests.test_combinations import cells_of_a_mesh

PIPELINE, COMPILE, OFFLOAD = "pipeline.stages=2", "compile.method=torch", "offload.optimizer=cpu"
INTERLEAVED = "pipeline.schedule=interleaved"
MESHES = [
    *on(2, f"stage=1 {PIPELINE} {OFFLOAD}"),
    *on(4, f"stage=1 {PIPELINE} tensor=2", f"stage=1 {PIPELINE} sequence=2", f"stage=1 {PIPELINE} expert=2"),
    *on(4, "stage=3 tensor=2 sequence=2", "stage=2 tensor=2 expert=2", "stage=2 sequence=2 expert=2"),
    *on(4, "stage=3 shard=2", f"stage=1 {PIPELINE} {INTERLEAVED} tensor=2"),
    *on(4, *(f"stage=1 {PIPELINE} {INTERLEAVED} {axis}=2" for axis in ("sequence", "expert")), exhaustive=True),
    *on(2, f"stage=1 {PIPELINE} {INTERLEAVED} {OFFLOAD} {COMPILE}", exhaustive=True),
    *on(2, f"stage=1 {PIPELINE} {COMPILE}", f"stage=3 tensor=2 {COMPILE}"),
    *on(2, f"stage=2 sequence=2 {COMPILE}", f"stage=2 expert=2 {COMPILE}", exhaustive=True),
    *on(4, *(f"stage=0 {PIPELINE} {axis}=2" for axis in ("tensor", "sequence", "expert")), exhaustive=True),
    *on(4, *(f"stage={stage} tensor=2 sequence=2" for stage in (0, 1, 2)), exhaustive=True),
    *on(
        4, *(f"stage={stage} {axis}=2 expert=2" for stage in (0, 3) for axis in ("tensor", "sequence")), exhaustive=True
    ),
    *on(
        4,
        "stage=1 shard=2",
        "stage=2 shard=2",
        f"stage=2 shard=2 {OFFLOAD}",
        "stage=3 expert=2 shard=2",
        exhaustive=True,
    ),
    *on(8, *(f"stage=1 {PIPELINE} tensor=2 {third}" for third in ("", "sequence=2", "expert=2")), exhaustive=True),
    *on(8, "stage=3 tensor=2 shard=2", "stage=2 sequence=2 shard=2", f"stage=1 {PIPELINE} shard=2", exhaustive=True),
    *on(8, "stage=3 tensor=2 sequence=2 expert=2", exhaustive=True),
]


def test_each_pair_that_the_manual_allows_has_a_mesh():
    tried = [set(case.values[0].split()) for case in MESHES]
    for cell in cells_of_a_mesh():
        assert any({each.removeprefix("parallel.") for each in cell} <= mesh for mesh in tried), cell


def edit(trainer, module, _):
    """Reads and writes a weight that each axis cuts."""
    layer = module.model.model.layers[1]
    for weight in (layer.self_attn.o_proj.weight, list(layer.mlp.parameters())[-1]):
        dszero.tensors.write(weight, "weight", dszero.tensors.read(weight).flip(0))
        dszero.tensors.update_grads(weight, lambda gradient: gradient * 2, local=True)


def with_callbacks():
    return [hooks(on_before_optimizer_step=edit), GradientMonitor(1), ShardedEMA(0.5)]


def parts_of_the_state(mesh):
    """Under tensor and expert parallelism together, the experts are cut only by the latter."""
    stage, settings = meshes.parsed(mesh)
    sizes = {"tensor": 1, "expert": 1, "sequence": 1, **settings.get("parallel", {})}
    stages = settings.get("pipeline", {}).get("stages", 1)
    if stage == 0:
        return stages * max(sizes["tensor"], sizes["expert"])
    ranks = stages * sizes["shard"] * sizes["tensor"] * sizes["sequence"] if "shard" in sizes else dist.get_world_size()
    return ranks // (sizes["tensor"] if sizes["expert"] > 1 else 1)


@pytest.mark.parametrize("mesh", MESHES)
def test_a_mesh_trains_as_one_device_and_holds_its_share(mesh):
    def look(trainer, module):
        whole = 2 * 4 * sum(dszero.tensors.shape(param).numel() for param in module.parameters())
        shares.append(dszero.tensors.state_bytes(module, trainer.optimizers)["optimizer"] / whole)

    shares = []
    meshes.assert_trains_right(mesh, callbacks=with_callbacks, extra=lambda: [hooks(on_train_end=look)])
    # Every tensor-parallel rank has the embedding, which is a tenth of the model.
    assert 0 < shares[0] < 1.4 / parts_of_the_state(mesh)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [case for case in MESHES if COMPILE not in case.values[0]])
def test_a_checkpoint_goes_to_ddp_and_back_and_to_another_mesh(mesh, tmp_path):
    make, sharded = meshes.model_for(mesh), {"checkpoint": {"format": "sharded"}}
    legs = [(mesh, None), (DDP, None), (mesh, sharded), ("stage=3 tensor=2", None)]
    path = None
    for epochs, (layout, settings) in enumerate(legs, 1):
        model = meshes.train(layout, make(), settings, path, 2 * meshes.ROWS, max_epochs=epochs, limit_val_batches=0)
        model.trainer.save_checkpoint(path := tmp_path / f"{epochs}.ckpt")

    def unbroken():
        return meshes.train(ALONE, make(), rows=2 * meshes.ROWS, max_epochs=4, limit_val_batches=0)

    assert_close(model, oracles.once(unbroken, "unbroken", make))


class Declared(GPT):
    """It has a plan of its own, with a fused layer."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(layers=2, width=16, heads=2, context=8)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch).flatten(0, 1), batch.roll(1, 1).flatten())
        self.log("mean", loss, sync_dist=True, batch_size=len(batch))
        return loss

    validation_step = meshes.Logging.validation_step
    configure_optimizers = meshes.Logging.configure_optimizers


@pytest.mark.parametrize("mesh", on(4, f"stage=1 {PIPELINE} tensor=2"))
def test_a_users_tensor_plan_is_checked_in_a_pipeline(mesh):
    meshes.assert_trains_right(mesh, Declared)
    model = Declared()
    model.tensor_plan = lambda: GPT.tensor_plan(model) | {"blocks.*.attention_in.1": "column"}
    with pytest.raises(dszero.DSZeroError, match="gives another result when sharded"):
        meshes.train(mesh, model)


class Built(meshes.Logging):
    def __init__(self):
        super().__init__(None)

    def configure_model(self):
        self.model = self.model or meshes.dense().model


class Factored(meshes.Logging):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters(), eps=(1e-3, 1e-3))


@pytest.mark.parametrize("mesh", on(4, f"stage=1 {PIPELINE} tensor=2", "stage=3 shard=2"))
def test_a_model_from_configure_model_with_activation_checkpointing(mesh):
    assert_close(meshes.train(mesh, Built(), {"activation_checkpointing": True}), meshes.train(ALONE, Built()))


@pytest.mark.parametrize("mesh", on(4, f"stage=1 {PIPELINE} tensor=2", "stage=2 shard=2", "stage=3 tensor=2 expert=2"))
def test_a_per_tensor_optimizer(mesh):
    make = meshes.model_for(mesh)
    meshes.assert_trains_right(mesh, lambda: Factored(make().model))


def fail_on(failing, mesh):
    def fail(*_):
        calls.append(None)
        if dist.get_rank() in failing and len(calls) == 2:
            raise ZeroDivisionError("planted")

    model, calls = meshes.model_for(mesh)(), []
    model.model.model.layers[0].input_layernorm.register_forward_pre_hook(fail)
    meshes.train(mesh, model)


@pytest.mark.parametrize("mesh", on(4, f"stage=1 {PIPELINE} expert=2", f"stage=1 {PIPELINE} tensor=2"))
def test_an_error_in_a_stage_reaches_all_stages(mesh):
    with pytest.raises((ZeroDivisionError, dszero.DSZeroError), match="planted"):
        fail_on([1] if "expert" in mesh else [0, 1], mesh)


@needs_a_device_a_rank
@pytest.mark.exhaustive
def test_an_error_on_one_tensor_parallel_rank_is_raised_although_the_other_waits(on_ranks):
    with pytest.raises(RankFailure, match="ZeroDivisionError: planted"):
        on_ranks(4, fail_on, [1], f"stage=1 {PIPELINE} tensor=2")


@pytest.mark.parametrize("mesh", on(4, f"stage=1 {PIPELINE} expert=2"))
def test_expert_parallel_ranks_whose_batches_differ_in_their_rows(mesh):
    """A rank with its one row twice has the loss that it has with the row once."""

    def run(repeats):
        model = meshes.sparse()
        model.on_before_batch_transfer = lambda batch, _: batch if dist.get_rank() % 2 else batch[:1].repeat(repeats, 1)
        return meshes.train(mesh, model, rows=2 * meshes.ROWS)

    assert_close(run(1), run(4))


class Ragged(meshes.Logging):
    """Its rows differ in their number of labels. It is the mean over the ranks' batches that DDP would train on."""

    calls = 0

    def __init__(self):
        super().__init__(meshes.sparse().model)
        self.rows = SumMetric()

    def labels(self, batch):
        return batch.masked_fill(batch % 3 == 0, -100)

    def training_step(self, batch):
        self.calls += 1
        self.rows.update(batch.new_ones(len(batch)))
        parts = batch.view(-1, 2, batch.shape[1]).unbind(1) if self.trainer.world_size == 1 else [batch]
        losses = [self.model(input_ids=part, labels=self.labels(part), use_cache=False).loss for part in parts]
        return sum(losses) / len(losses)


class Weighted(Ragged):
    def pipeline_weight(self, batch):
        return (self.labels(batch)[:, 1:] >= 0).sum()


@pytest.mark.parametrize("mesh", on(4, f"stage=1 {PIPELINE} expert=2"))
def test_expert_parallel_ranks_whose_rows_differ_in_their_labels(mesh):
    expected = meshes.train(ALONE, Ragged(), limit_val_batches=0)
    assert_close(meshes.train(mesh, Weighted(), limit_val_batches=0), expected)
    with pytest.warns(UserWarning, match="ran a batch twice"):
        actual = meshes.train(mesh, Ragged(), limit_val_batches=0)
    assert_close(actual, expected)
    assert (actual.calls, actual.rows.sum_value) == (expected.calls, expected.rows.sum_value / 2)


class Wrapped(Stack):
    """All its layers lie in one callable module, and none repeats."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(self._modules.pop("embed"), self._modules.pop("blocks")[0], self._modules.pop("head"))

    def pipeline_layers(self):
        return list(self.body)

    def forward(self, tokens):
        return self.body(tokens)


@needs_a_device_a_rank
@pytest.mark.compiles
@pytest.mark.ranks(2)
def test_a_pipeline_compiles_its_layers_and_not_what_calls_them():
    settings = {"compile": {"method": "torch", "backend": "aot_eager"}, "activation_checkpointing": "Block"}
    actual, _ = assert_trains_as_one_device(piped(), Wrapped, settings, max_epochs=1)
    assert dist.get_rank() or actual.trainer.strategy.compile_report["graphs"]  # The last layer runs eagerly.


def test_an_impossible_mesh_gets_one_error_with_the_arithmetic():
    with pytest.raises(dszero.ConfigError) as error:
        dszero.plan(meshes.dense(), None, devices=6, parallel={"tensor": 2, "sequence": 2})
    assert error.value.problems == (
        "parallel.sequence=2 x parallel.tensor=2 = 4, which does not divide the job's 6 ranks. "
        "Use 8 ranks, or sizes whose product is 3.",
    )
