"""The handles that stand for torch.distributed's groups in a saved file."""

import os
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed import DistError

from ... import ranks
from ..._classes import ProcessGroup
from ..._errors import invalid
from ..._native import extension
from ..._torch_compat import c10d

GroupNames = Mapping[torch.distributed.ProcessGroup, str] | None

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, ranks.__file__))


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def refusal(reason: str, where: str = "") -> DistError:
    """By default it names the innermost line of the model's own."""
    if not where:
        line = next(f for f in reversed(traceback.extract_stack()) if not is_library(f.filename))
        where = f'File "{line.filename}", line {line.lineno}: {line.line}'
    return invalid(f"the model cannot be saved: {reason}\n  {where}")


class Groups:
    """Those that a model has been seen to use."""

    def __init__(self, names: GroupNames = None, any_rank: bool = False) -> None:
        self._names, self._any_rank = dict(names or {}), any_rank
        self.members: dict[str, list[int]] = {}
        self._handles: dict[str, ProcessGroup] = {}
        for group, name in self._names.items():
            if not isinstance(group, torch.distributed.ProcessGroup) or not isinstance(name, str):
                raise refusal(f"`groups` must map process groups to names, and has {group!r}")

    def handles(self) -> list[ProcessGroup]:
        """In the order in which a loader creates their groups."""
        return [self._handles[name] for name in sorted(self._handles)]

    def handle(self, group: Any) -> Any:
        """For whatever torch takes as a group: None, a group, its name, or a mesh's axis."""
        group = c10d.resolve(group)
        name, members = self._describe(group)
        if self.members.setdefault(name, members) != members:
            raise refusal(
                f'the groups of ranks {self.members[name]} and {members} are both "{name}". '
                "Name them with `groups`"
            )
        rank = -1 if self._any_rank else members.index(c10d.own_rank())
        return self._handles.setdefault(name, extension.handle_with_members(name, rank, members))

    def note_use_of_rank(self, group: Any) -> None:
        self.handle(group)
        if self._any_rank:
            raise refusal("it depends on its rank, so any_rank must be False")

    def _describe(self, group: Any) -> tuple[str, list[int]]:
        if c10d.is_our_view(group):
            name, members = group.group_name, ranks.get_process_group_ranks(group.group_name)
            return self._names.get(group, name), members
        members = c10d.ranks_if_known(group)
        if group is torch.distributed.group.WORLD:
            name = "world"
        elif group.group_desc in ("", "undefined"):
            name = "ranks_" + "_".join(map(str, members))
        else:
            name = group.group_desc.removeprefix("mesh_")
        return self._names.get(group, name), members
