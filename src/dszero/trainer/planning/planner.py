"""A released import path of `plan`."""

from dszero.planning.planner import plan

__all__ = ["plan"]
