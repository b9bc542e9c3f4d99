"""torch.distributed for TorchScript models: named process groups that can be saved."""

# ruff: noqa: F403
from . import functional as functional
from . import jit as jit
from . import nn as nn
from . import reduce_op
from ._classes import *
from ._native import __version__ as __version__
from ._native import cmake_prefix_path as cmake_prefix_path
from .collectives import *
from .collectives import all_gather_into_tensor, reduce_scatter_tensor
from .groups import *
from .interop import *
from .local import run_local as run_local
from .messages import *
from .messages import P2POp as P2POp
from .multi_tensor import *
from .objects import *
from .observe import *
from .porting import *
from .ranks import *
from .saving import *
from .serving import *
from .sharding import merge as merge
from .sharding import plan as plan
from .sharding import shard as shard

ReduceOp = reduce_op
all_gather_single = all_gather_into_tensor
reduce_scatter_single = reduce_scatter_tensor
