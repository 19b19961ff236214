import inspect

import lightning as L
import pytest

import dszero
from dszero.config.stock_arguments import ADVICE
from tests.support.processes import ROOT


@pytest.mark.parametrize(("name", "stage"), [("dszero", 2), *((f"dszero_stage_{stage}", stage) for stage in range(4))])
def test_names(name, stage):
    assert L.Trainer(strategy=name, accelerator="cpu", barebones=True).strategy.settings.stage == stage


def test_arguments_of_ddp_reach_it():
    strategy = dszero.DSZeroStrategy(timeout=90, process_group_backend="gloo")
    assert (strategy._timeout.total_seconds(), strategy.process_group_backend) == (90, "gloo")


def test_fabric_has_the_same_names():
    assert L.Fabric(strategy="dszero_stage_3", accelerator="cpu").strategy.settings.stage == 3


STOCK = [L.pytorch.strategies.DeepSpeedStrategy, L.fabric.strategies.DeepSpeedStrategy]


@pytest.mark.parametrize(
    ("stock", "ours"), [(STOCK[0], dszero.DSZeroStrategy), (STOCK[1], dszero.fabric.DSZeroStrategy)]
)
def test_each_argument_of_the_stock_strategy_is_taken_or_answered(stock, ours):
    taken = {*inspect.signature(dszero.DSZeroStrategy).parameters, "precision"}
    table = (ROOT / "docs/moving.md").read_text()
    for name in inspect.signature(stock).parameters.keys() - taken:
        with pytest.raises(dszero.ConfigError) as raised:
            ours(**{name: 1})
        assert ADVICE[name] in str(raised.value) and f"`{name}`" in table
