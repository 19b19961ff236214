"""Finds sharded weights that a checkpoint holds inside objects, such as a loss module among the hyperparameters."""

from contextlib import AbstractContextManager, nullcontext

from dszero.checkpoint.tree import MODEL_STATE, Checkpoint, pickled_tensors
from dszero.distributed import ranks
from dszero.state.params import owners
from dszero.state.view import ShardView


def gathered_for_pickling(checkpoint: Checkpoint, view: ShardView) -> AbstractContextManager[None]:
    """All-gathers those weights, since rank 0 pickles alone."""
    sharded = list(filter(owners.owner_of, view.module.parameters()))
    others = {key: value for key, value in checkpoint.items() if key not in MODEL_STATE}
    found = pickled_tensors(others) if sharded and ranks.rank() == 0 else set()
    numbers = ranks.broadcast_object([n for n, param in enumerate(sharded) if param in found]) if sharded else []
    return view.gathered([], [sharded[number] for number in numbers], grads=False) if numbers else nullcontext()
