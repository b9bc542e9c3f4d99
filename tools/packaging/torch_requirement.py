"""Tells scikit-build-core that a wheel requires the torch version that it is built with."""

import importlib.metadata
from collections.abc import Mapping


def dynamic_metadata(field: str, settings: Mapping[str, object] | None = None) -> list[str]:
    # Without the local part: the CPU and CUDA builds of one version have one ABI.
    return [f"torch=={importlib.metadata.version('torch').partition('+')[0]}"]


def dynamic_wheel(field: str, settings: Mapping[str, object] | None = None) -> bool:
    """An sdist does not settle it."""
    return True
