import lightning as L
import pytest

import dszero
from tests.support.commands import python

OTHER_PACKAGE = """
import sys, {}
assert "deepspeed" not in sys.modules
for strategy in ("dszero_stage_3", dszero.DSZeroStrategy()):
    try:
        pytorch_lightning.Trainer(strategy=strategy, accelerator="cpu")
    except dszero.ConfigError as error:
        print(error)
"""


@pytest.mark.parametrize(("name", "stage"), [("dszero", 2), *((f"dszero_stage_{stage}", stage) for stage in range(4))])
def test_names(name, stage):
    assert L.Trainer(strategy=name, accelerator="cpu", barebones=True).strategy.settings.stage == stage


def test_arguments_of_ddp_reach_it():
    strategy = dszero.DSZeroStrategy(timeout=90, process_group_backend="gloo")
    assert (strategy._timeout.total_seconds(), strategy.process_group_backend) == (90, "gloo")


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["dszero, pytorch_lightning", "pytorch_lightning, dszero"])
def test_the_other_lightning_package_is_told_what_to_import(imports, tmp_path):
    assert python("-c", OTHER_PACKAGE.format(imports), cwd=tmp_path).count("from `lightning.pytorch`") == 2
