"""Trains an oracle once on each rank, and hands it to every test that asks for the same run."""

import types

import torch

_trained = {}


class _Unique(Exception):
    """The run depends on an object that it may change, or that a test may read afterwards."""


def once(train, *recipe):
    """`train()`, or its earlier result for the same `recipe`, unless a test has used that model for another run."""
    try:
        key = _key(recipe)
    except _Unique:
        return train()
    model, trainer, stage, weights = _trained.get(key, (None,) * 4)
    if model is None or (model._trainer, trainer.state.fn) != (trainer, stage) or not _has(model, weights):
        model = train()
        weights = {name: value.clone() for name, value in model.state_dict().items()}
        _trained[key] = model, model.trainer, model.trainer.state.fn, weights
    return model


def _has(model, weights):
    now = model.state_dict()
    return now.keys() == weights.keys() and all(torch.equal(now[name], weights[name]) for name in now)


def _key(value):
    if value is None or isinstance(value, bool | int | float | str):
        return type(value), value
    if isinstance(value, type) and "<locals>" not in value.__qualname__:
        return value
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, types.FunctionType):
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        return id(value.__code__), _key(cells), _key(value.__defaults__)
    raise _Unique
