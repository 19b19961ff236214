"""What differs between the supported versions of torch."""

from lightning_utilities.core.imports import RequirementCache

RECENT_TORCH = "torch>=2.11"
"""Pipelines and compiling need this."""
HAS_RECENT_TORCH = bool(RequirementCache(RECENT_TORCH))
