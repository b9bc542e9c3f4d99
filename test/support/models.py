"""Saving and loading scripted modules, and seeing which calls they make."""

import contextlib
import io
import zipfile

import torch

import dist_c10d as dist


class RowParallel(torch.nn.Module):
    """One of `size` shards of a layer whose weight is `arange(12).view(6, 2)`."""

    def __init__(self, rank, size=2, group="tp"):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(12.0).view(6, 2).chunk(size)[rank].clone())
        self.tp = dist.ProcessGroup(group, rank=rank, size=size)

    def forward(self, x):
        mine = x.chunk(dist.get_world_size(self.tp))[dist.get_rank(self.tp)]
        return dist.functional.reduce_from_group(mine @ self.weight, self.tp)


def assert_is_the_whole_layer(shard):
    x = torch.arange(6.0)
    assert torch.equal(shard(x), x @ torch.arange(12.0).view(6, 2))


def to_bytes(module):
    file = io.BytesIO()
    dist.jit.save(module, file)
    return file.getvalue()


def reloaded(module):
    return dist.jit.load(io.BytesIO(to_bytes(module)))


def reloaded_program(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def frozen(module):
    return dist.jit.freeze(dist.jit.script(module).eval())


def handle_from_state(class_name, state):
    """What unpickling does, on a state of the caller's choosing."""
    handle = torch.ScriptObject.__new__(torch.ScriptObject)
    handle.__setstate__((state, f"__torch__.torch.classes.dist_c10d.{class_name}"))
    return handle


def edited(archive, edit):
    """A copy of a saved model in which each entry is `edit(name, content)`."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(file, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, edit(name, source.read(name)))
    return file.getvalue()


@contextlib.contextmanager
def recorded_calls(group=None):
    """Yields a list that gets the name and bytes of each call that ends on the group."""
    calls = []
    remove = dist.on_completion(group, lambda call: calls.append((call.name, call.bytes)))
    try:
        yield calls
    finally:
        remove()
