"""Loads the core, and the extension that binds it."""

import atexit
import importlib
import re
from pathlib import Path
from typing import Any

import torch

from ._build_info import TORCH_VERSION, VERSION

__version__ = VERSION

cmake_prefix_path = str(Path(__file__).parent)
"""What to add to CMAKE_PREFIX_PATH for find_package(dist_c10d)."""

# libtorch has no stable ABI for torchbind or c10d, so another version would fail to link, or worse.
if re.findall(r"\d+", torch.__version__)[:3] != TORCH_VERSION.split("."):
    raise ImportError(
        f"dist_c10d was built with torch {TORCH_VERSION}, but torch {torch.__version__} is "
        "installed. Rebuild it for this one, from its source folder or URL:\n"
        "  pip install scikit-build-core\n"
        "  pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall SOURCE"
    )

extension: Any = importlib.import_module("._C", __package__)

# Pending calls hold tensors and callbacks, which need a running interpreter to be let go of.
atexit.register(extension.prepare_for_exit)
