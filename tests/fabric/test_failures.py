"""A Fabric loop that fails on one rank."""

import pytest
import torch

from tests.fabric.test_fabric import batches, launched, set_up
from tests.support.ranks import RankFailure


def call_once_more_on_rank_1():
    with launched(3) as fabric, torch.no_grad():
        model, _ = set_up(fabric)
        tokens = next(iter(batches(fabric)))[0]
        for _ in range(1 + fabric.global_rank):
            model(tokens)
        fabric.barrier()


@pytest.mark.slow
def test_the_error_names_the_line_and_a_teardown_does_not_hide_it(on_ranks):
    with pytest.raises(RankFailure, match=r"ShardError: .* at \S*test_failures.py:\d+"):
        on_ranks(2, call_once_more_on_rank_1)
