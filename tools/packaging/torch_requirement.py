"""Tells scikit-build-core that a wheel requires the torch version that it is built with."""

import importlib.metadata
from collections.abc import Mapping

Table = Mapping[str, object]


def dynamic_metadata(settings: Table, project: Table) -> dict[str, list[str]]:
    # Without the local part: the CPU and CUDA builds of one version have one ABI.
    return {"dependencies": [f"torch=={importlib.metadata.version('torch').partition('+')[0]}"]}


def dynamic_wheel(settings: Table) -> dict[str, bool]:
    """An sdist does not settle it."""
    return {"dependencies": True}
