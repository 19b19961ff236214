"""Every change that dszero makes to DeepSpeed.

Each is a subclass, or a `@patch` function whose changes are undone when its scope ends. The docstring gives the reason.
`tests/zero/test_upstream_faults.py` has a test for each, which fails once DeepSpeed no longer needs it.
"""
