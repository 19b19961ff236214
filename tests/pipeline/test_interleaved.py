"""`pipeline.schedule="interleaved"`, and the order of both schedules."""

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics import Accuracy, MeanMetric

import dszero
from dszero.callbacks import PipelineMonitor
from dszero.config.pipeline import bubble, micro_batch_count
from dszero.parallel.pipeline.instructions import finish_times, instructions
from dszero_configs.schema import PipelineConfig
from tests.pipeline.test_parity import HARD, Noisy, TwoArguments, WithAuxiliaryLoss
from tests.support.pipelines import Chain, Stack, assert_trains_as_one_device, fit_as, needs_a_device_a_rank, piped
from tests.support.training import ALONE, WORDS, assert_close

pytestmark = needs_a_device_a_rank


def interleaved(stages=2, **more):
    return piped(stages, schedule="interleaved", **more)


@st.composite
def pipelines(draw):
    stages, chunks = draw(st.integers(2, 5)), draw(st.integers(1, 3))
    config = PipelineConfig(stages=stages, **{"schedule": "interleaved", "chunks": chunks} if chunks > 1 else {})
    return config, chunks, micro_batch_count(config, draw(st.integers(1, 20)))


@given(pipelines())
def test_the_formula_gives_the_bubble_of_the_schedule(pipeline):
    config, chunks, count = pipeline
    programs = instructions(config.stages, chunks, count, True)
    ends = finish_times([[each for kind, each in program if kind == "run"] for program in programs])
    assert len(ends) == 2 * config.stages * chunks * count
    assert 1 - 3 * chunks * count / max(ends.values()) == pytest.approx(bubble(config, count))


@given(pipelines(), st.booleans())
def test_no_stage_hangs_if_a_send_waits_for_its_receive(pipeline, training):
    """As under NCCL, which also matches transfers by their order alone."""
    config, chunks, count = pipeline
    programs = instructions(config.stages, chunks, count, training)
    left = [[each for each in program if each[0] != "run"] for program in programs]
    while any(left):
        heads = [program[0] if program else None for program in left]
        sent = next(head[1] for head in heads if head and head[0] == "send" and ("receive", head[1]) in heads)
        assert heads.index(("receive", sent)) == sent.next().chunk % config.stages
        del left[sent.chunk % config.stages][0], left[sent.next().chunk % config.stages][0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("micro_batches", [4, 1])
def test_ties_accumulation_and_clipping(micro_batches):
    assert_trains_as_one_device(interleaved(micro_batches=micro_batches), Chain, **HARD)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("stages", "chunks"), [(2, 3), (4, 2)])
def test_four_ranks(stages, chunks):
    class Long(Stack):
        def __init__(self):
            super().__init__()
            self.blocks.extend(Stack().blocks)

    assert_trains_as_one_device(interleaved(stages, chunks=chunks), Long, **HARD)


class Counting(Stack):
    def __init__(self):
        super().__init__()
        self.steps, self.accuracy, self.tokens = 0, Accuracy("multiclass", num_classes=WORDS), MeanMetric()

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.tokens.update(batch[0].float())
        self.log("tokens", self.tokens, on_epoch=True, on_step=False)
        self.accuracy(scores := self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True, on_step=False)
        return scores.square().mean() * self.steps


@pytest.mark.ranks(2)
@pytest.mark.parametrize("micro_batches", [2, 1])
def test_a_step_counts_once_although_each_chunk_runs_it(micro_batches):
    actual, expected = assert_trains_as_one_device(interleaved(micro_batches=micro_batches), Counting)
    assert actual.steps == expected.steps


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [WithAuxiliaryLoss, TwoArguments])
def test_several_tensors_cross(make):
    assert_trains_as_one_device(interleaved(partition=[2, 3, 4]), make, max_epochs=1, validate=True)


@pytest.mark.ranks(2)
def test_random_draws_are_those_of_the_other_schedule():
    assert_close(fit_as(interleaved(micro_batches=4), Noisy()), fit_as(piped(micro_batches=4), Noisy()))


@pytest.mark.ranks(2)
def test_a_checkpoint_resumes_under_the_other_schedule(tmp_path):
    fit_as(interleaved(), Chain(), {"checkpoint": {"format": "sharded"}}, max_epochs=1).trainer.save_checkpoint(
        path := tmp_path / "first.ckpt"
    )
    assert_close(fit_as(piped(), Chain(), ckpt_path=path), fit_as(ALONE, Chain()))


@pytest.mark.ranks(2)
def test_an_error_in_a_later_chunk_reaches_the_other_stage():
    model = Stack()
    model.blocks[2].up.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(dszero.DSZeroError if dist.get_rank() else ZeroDivisionError, match="by zero"):
        fit_as(interleaved(partition=[2, 3, 4]), model)


@pytest.mark.ranks(2)
def test_the_measured_bubble_is_logged_beside_the_formulas():
    model = fit_as(interleaved(micro_batches=4), Stack(), callbacks=[PipelineMonitor(1)], max_steps=1)
    assert model.trainer.callback_metrics["pipeline/expected_bubble"] == pytest.approx(1 / 9)
    assert 0 < model.trainer.callback_metrics["pipeline/bubble"] < 1


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ({"schedule": "interleaved"}, "has no effect with pipeline.stages=1"),
        ({"stages": 2, "chunks": 2}, "has no effect with pipeline.schedule='1f1b'"),
        ({"stages": 2, "schedule": "gpipe"}, "not valid"),
        ({"stages": 2, "schedule": "interleaved", "partition": [2]}, "List 3 cuts"),
        ({"stages": 2, "schedule": "interleaved", "micro_batches": 5}, "Set it to 4"),
    ],
)
def test_settings_that_are_refused(pipeline, message):
    with pytest.raises(dszero.ConfigError, match=message):
        dszero.DSZeroStrategy(pipeline=pipeline)
