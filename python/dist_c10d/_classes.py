"""The torchbind classes. _classes.pyi describes them to type checkers."""

from typing import Union

import torch

from . import _native  # noqa: F401 - registers the classes

frontend = torch.classes.dist_c10d.frontend
ProcessGroup = torch.classes.dist_c10d.ProcessGroup
ProcessGroupNCCL = torch.classes.dist_c10d.ProcessGroupNCCL
ProcessGroupNCCLOptions = torch.classes.dist_c10d.ProcessGroupNCCLOptions
Work = torch.classes.dist_c10d.Work
Store = torch.classes.dist_c10d.Store
FileStore = torch.classes.dist_c10d.FileStore
HashStore = torch.classes.dist_c10d.HashStore
PrefixStore = torch.classes.dist_c10d.PrefixStore
TCPStore = torch.classes.dist_c10d.TCPStore

Group = Union[str, ProcessGroup, None]
AnyStore = Union[Store, FileStore, HashStore, PrefixStore, TCPStore]
