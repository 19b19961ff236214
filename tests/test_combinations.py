"""Each combination that the manual's table allows trains right, with recomputation and a sharded checkpoint."""

import pytest
from omegaconf import OmegaConf

import dszero
from tests.support import parallel
from tests.support.compiled import assert_trains_as_eager_ddp
from tests.support.pipelines import Stack, assert_trains_as_one_device, needs_a_device_a_rank
from tests.support.training import DDP, assert_close, assert_trains_as, hooks
from tests.test_docs import is_accepted, table


def cells():
    (_, *columns), *rows = ([cell.strip("`") for cell in row] for row in table("choosing.md", "## What combines"))
    return [(row, column) for row, *said in rows for column, cell in zip(columns, said, strict=True) if cell == "yes"]


def cells_of_a_mesh():
    """Those that `tests/parallel/test_meshes.py` runs."""
    kinds = ("pipeline", "parallel", "compile")
    return [
        (row, column)
        for row, column in cells()
        if (row.startswith(kinds) and column.startswith(kinds)) or column.startswith("pipeline")
    ]


def allowed():
    for row, column in (cell for cell in cells() if cell not in cells_of_a_mesh()):
        builds = row.endswith("nvme") or row == "offload.optimizer=cpu"
        marks = [pytest.mark.slow] * builds + [needs_a_device_a_rank] * row.startswith("pipeline")
        marks += [pytest.mark.compiles] * ("compile" in row + column or row.endswith("adaptive"))
        yield pytest.param(row, column, marks=marks)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("row", "column"), list(allowed()))
def test_a_cell_that_says_yes(row, column, tmp_path):
    leanest = next(f"stage={stage}" for stage in (3, 2, 1) if is_accepted(f"stage={stage}", row, column))
    given = [leanest, *["compile.method=deepcompile"] * row.endswith("adaptive"), row, column]
    settings = OmegaConf.to_container(OmegaConf.from_dotlist(given))
    settings |= {"activation_checkpointing": True, "checkpoint": {"format": "sharded"}}
    stage, path, models = settings.pop("stage"), tmp_path / "a.ckpt", []
    if row.endswith("nvme"):
        settings["offload"]["nvme_path"] = tmp_path

    def save(trainer, module):
        if isinstance(trainer.strategy, dszero.DSZeroStrategy):
            trainer.save_checkpoint(path)
            models.append(module)

    flags = {"callbacks": lambda: [hooks(on_train_end=save)], "max_epochs": 1}
    if "pipeline" in settings:
        assert_trains_as_one_device((stage, settings.pop("pipeline")), Stack, settings, **flags)
    elif "compile" in settings:
        settings["compile"]["backend"] = "aot_eager"
        assert assert_trains_as_eager_ddp(stage, settings, "tied", **flags)["graphs"]
    elif "parallel" in settings:
        (axis,) = settings["parallel"]
        parallel.assert_trains_right(
            axis, stage, parallel.mixtral if axis == "expert" else parallel.llama, 2, settings, **flags
        )
    else:
        assert_trains_as(DDP, stage, Stack, settings, **flags)
    saved = {name: value.clone() for name, value in dszero.read_checkpoint(path)["state_dict"].items()}
    assert_close(saved, dict(models[0].state_dict()), 0)
