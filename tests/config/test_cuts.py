import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dszero
from dszero.config.pipeline import even_bounds, stage_bounds


@given(st.lists(st.integers(0, 50), min_size=2, max_size=9), st.data())
def test_no_other_cuts_make_the_largest_stage_smaller(sizes, data):
    stages = data.draw(st.integers(2, len(sizes)))

    def largest(bounds):
        return max(sum(sizes[start:stop]) for start, stop in itertools.pairwise(bounds))

    every = [[0, *cuts, len(sizes)] for cuts in itertools.combinations(range(1, len(sizes)), stages - 1)]
    bounds = stage_bounds(dszero.PipelineConfig(stages=stages), sizes)
    assert bounds in every
    assert largest(bounds) == min(map(largest, every))


@given(st.integers(1, 40), st.integers(0, 200))
def test_even_parts_are_never_empty_and_differ_by_one_at_most(parts, extra):
    sizes = [stop - start for start, stop in itertools.pairwise(even_bounds(parts + extra, parts))]
    assert (len(sizes), sum(sizes)) == (parts, parts + extra)
    assert max(sizes) - 1 <= min(sizes) >= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stage": 2, "pipeline": {"stages": 2}}, "pipeline.stages=2 needs stage 0 or 1, but stage=2"),
        ({"deepspeed": {"zero_optimization": {"stage": 3}}, "pipeline": {"stages": 2}}, "but stage=3"),
        ({"pipeline": {"micro_batches": 4}}, "pipeline.micro_batches has no effect"),
        ({"pipeline": {"stages": 3, "partition": (2,)}}, "List 2 cuts"),
        ({"pipeline": {"stages": 3, "partition": [2, 2]}}, "a rising list"),
        ({"pipeline": {"stages": 2.0}}, "pipeline.stages: 2.0 is not valid"),
        ({"pipeline": {"stage": 2}}, "Did you mean pipeline.stages"),
        ({"pipeline": 2}, "any of stages, micro_batches, partition"),
        ({"pipeline": {"stages": 2}, "deepspeed": {"zero_optimization": {"overlap_comm": True}}}, "would ignore it"),
        ({"activation_checkpointing": [3]}, "the names of classes"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, message):
    with pytest.raises(dszero.ConfigError, match=message):
        dszero.DSZeroStrategy(**arguments)


def test_a_pipeline_defaults_to_stage_1():
    assert dszero.DSZeroStrategy(pipeline=dszero.PipelineConfig(stages=2)).settings.stage == 1
