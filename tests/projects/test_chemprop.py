"""Molecular properties. The model keeps metrics and a loss among its hyperparameters."""

import numpy as np
import pytest
from chemprop import data, models, nn

from tests.projects.harness import assert_runs_as_under_ddp, each_strategy, lifecycle

pytestmark = [pytest.mark.ranks(2)]


def message_passing_network():
    molecules = [f"{'C' * length}{group}" for length in range(1, 7) for group in ("O", "N", "C(=O)O", "c1ccccc1")]
    points = [data.MoleculeDatapoint.from_smi(each, np.array([len(each) ** 0.5])) for each in molecules]
    training, validation = data.MoleculeDataset(points[:16]), data.MoleculeDataset(points[16:])
    scaler = training.normalize_targets()
    validation.normalize_targets(scaler)
    head = nn.RegressionFFN(output_transform=nn.UnscaleTransform.from_standard_scaler(scaler))
    metrics = [nn.metrics.RMSE(), nn.metrics.MAE()]
    module = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), head, batch_norm=True, metrics=metrics)
    return (
        module,
        data.build_dataloader(training, 4, shuffle=False),
        data.build_dataloader(validation, 4, shuffle=False),
    )


@each_strategy
def test_a_message_passing_network(strategy, tmp_path):
    assert_runs_as_under_ddp(lifecycle, strategy, tmp_path, message_passing_network)
