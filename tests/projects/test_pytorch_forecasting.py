"""Time series. The models have recurrent layers, unused parameters and a loss among their hyperparameters."""

import numpy as np
import pandas as pd
import pytest
from pytorch_forecasting import DeepAR, TemporalFusionTransformer, TimeSeriesDataSet

from tests.projects.harness import assert_runs_as_under_ddp, each_strategy, lifecycle

pytestmark = [pytest.mark.ranks(2)]


def forecasting(kind):
    rows = [(str(series), time, 2 + np.sin(time / 2 + series)) for series in range(4) for time in range(14)]
    windows = TimeSeriesDataSet(
        pd.DataFrame(rows, columns=["series", "time", "value"]),
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=6,
        max_prediction_length=3,
        static_categoricals=["series"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["value"],
    )
    module = kind.from_dataset(windows, hidden_size=16, learning_rate=0.01)
    return module, windows.to_dataloader(train=False, batch_size=4), windows.to_dataloader(train=False, batch_size=12)


def transformer():
    return forecasting(TemporalFusionTransformer)


def autoregressive():
    return forecasting(DeepAR)


def predicted(module, loader, flags):
    del flags["callbacks"]  # They would displace its own.
    return module.predict(loader, trainer_kwargs=flags)


@each_strategy
@pytest.mark.parametrize("make", [transformer, autoregressive])
def test_a_forecaster(make, strategy, tmp_path):
    assert_runs_as_under_ddp(lifecycle, strategy, tmp_path, make, predicted, gradient_clip_val=0.1)
