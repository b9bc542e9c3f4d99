"""TorchScript's entry points, on every version of torch.

torch 2.16 took these names out of `torch.jit`, and kept the functions. On earlier versions, each is
the very function that `torch.jit` has.
"""

from torch.jit._async import fork, wait
from torch.jit._freeze import freeze, optimize_for_inference
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["fork", "freeze", "load", "optimize_for_inference", "save", "script", "trace", "wait"]
