"""A script that starts its own ranks: with each of Lightning's packages, by each start method."""

from pathlib import Path

import pytest
import torch

from tests.support.processes import finished
from tests.support.training import assert_close

SCRIPT = Path(__file__).with_name("standalone.py")
ALONE = {"WITHOUT_LIGHTNING": "1"}


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    def run(*arguments, env=None):
        if arguments not in results or env:
            folder = tmp_path_factory.mktemp("run")
            finished(SCRIPT, *arguments, "result.pt", cwd=folder, env=env)
            results[arguments] = torch.load(folder / "result.pt")
        return results[arguments]

    results = {}
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "strategy", "env"),
    [
        ("pytorch_lightning", "dszero_stage_3", ALONE),
        pytest.param("pytorch_lightning", "dszero", None, marks=pytest.mark.exhaustive),
        pytest.param("pytorch_lightning", "dszero_spawn", None, marks=pytest.mark.exhaustive),
        pytest.param("lightning", "dszero_spawn", None, marks=pytest.mark.exhaustive),
    ],
)
def test_a_trainer(result_of, package, strategy, env):
    assert_close(result_of("trainer", package, strategy, env=env), result_of("trainer", "lightning", "ddp"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "strategy", "env"),
    [
        ("lightning", "dszero_spawn", None),
        pytest.param("lightning", "dszero_stage_3", None, marks=pytest.mark.exhaustive),
        pytest.param("lightning_fabric", "dszero_stage_3", ALONE, marks=pytest.mark.exhaustive),
        pytest.param("lightning_fabric", "dszero", None, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive
def test_fabric(result_of, package, strategy, env):
    assert_close(result_of("fabric", package, strategy, env=env), result_of("fabric", "lightning", "ddp"))
