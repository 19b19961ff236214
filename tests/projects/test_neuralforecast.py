"""Time series, on `pytorch_lightning`. Each model builds its own Trainers, and is copied and saved between them."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from neuralforecast import NeuralForecast, models
from neuralforecast.tsdataset import TimeSeriesDataset

from tests.projects.harness import assert_has_moved, assert_runs_as_under_ddp, each_strategy, flags_for

pytestmark = [pytest.mark.ranks(2)]
MODELS = {
    "NHITS": {"mlp_units": [[32, 32]] * 3},
    "PatchTST": {"hidden_size": 16, "n_heads": 2, "linear_hidden_size": 32, "patch_len": 4, "stride": 2},
    "LSTM": {"encoder_hidden_size": 16, "decoder_hidden_size": 16},
}


def lifecycle(strategy, folder, name):
    """It has no resuming. It saves its model, loads that, and fits again."""
    rows = [(series, time, 2 + np.sin(time / 2 + series)) for series in range(8) for time in range(40)]
    frame = pd.DataFrame(rows, columns=["unique_id", "ds", "y"])
    sizes = {"h": 4, "input_size": 8, "max_steps": 4, "val_check_steps": 2, "batch_size": 2, "windows_batch_size": 16}
    forecaster = NeuralForecast([getattr(models, name)(**sizes, **MODELS[name], **flags_for(strategy))], freq=1)
    start = copy.deepcopy(forecaster.models[0].state_dict())
    forecaster.fit(frame, val_size=4)
    fitted = copy.deepcopy(forecaster.models[0].state_dict())
    assert_has_moved(forecaster.models[0].named_parameters(), start)
    forecaster.save(str(folder))
    dist.barrier()
    forecaster = NeuralForecast.load(str(folder))
    model = forecaster.models[0]
    model.trainer_kwargs.update(flags_for(strategy))
    forecaster.fit(frame, val_size=4)
    model = forecaster.models[0]
    series = TimeSeriesDataset.from_df(frame)[0]  # `NeuralForecast.predict` fails on several ranks under DDP too.
    return fitted, model.state_dict(), dict(model.metrics), torch.tensor(model.predict(series))


@each_strategy
@pytest.mark.parametrize("name", MODELS)
def test_a_forecaster(name, strategy, tmp_path):
    assert_runs_as_under_ddp(lifecycle, strategy, tmp_path, name)
