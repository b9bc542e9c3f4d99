"""Random programs of calls, blocking and not, on overlapping and strided views of one tensor.

A member's program never waits between collectives, so each must see the results of those before it.
The reference runs all members' programs in one process, with torch alone.
"""

import random
import time

import torch

import dist_c10d as dist
from dist_c10d import functional

STEPS = 12
# In int64s: a cache line, an opening step, and several pieces of a pipeline.
LENGTHS = (2, 6, 1000, 8200, 40_000)


class Views:
    """Picks views of a member's memory, which is cut into slots that they mostly coincide with."""

    def __init__(self, rng, length, size):
        self.rng, self.length, self.size = rng, length, size

    def disjoint(self, count, members=1):
        """As the size, stride and offset of each."""
        length = self.length * members
        slots = self.rng.sample(range(max(2, (self.size + 1) // members)), count)
        layout = self.rng.choice(["dense"] * 5 + ["shifted", "interleaved", "transposed"])
        if layout == "interleaved":
            return [((length,), (2,), slot // 2 * 2 * length + slot % 2) for slot in slots]
        if layout == "transposed" and members == 1:
            return [((2, length // 2), (1, 2), slot * length) for slot in slots]
        return [((length,), (1,), slot * length + (layout == "shifted")) for slot in slots]

    def one(self, members=1):
        return self.disjoint(1, members)

    def inputs(self, outputs):
        """One for each member, which may repeat each other and the outputs."""
        choices = outputs * 3 + self.one()
        return [self.rng.choice(choices) for _ in range(self.size)]

    def operands(self, reads, writes):
        shapes = {
            "none": lambda: [],
            "one": self.one,
            "whole": lambda: self.one(self.size),
            "list": lambda: self.disjoint(self.size),
        }
        outputs = shapes[writes]()
        if reads == "same":
            return outputs, outputs
        return self.inputs(outputs) if reads == "list" else shapes[reads](), outputs


def total(xs):
    return sum(xs[1:], xs[0])


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


# What each reads and writes; the call; and member `me`'s result from all members' flat inputs `xs`.
# In a call, `i` and `o` are the lists of inputs and outputs, and `k` has `async_op`.
CALLS = {
    "all_reduce": ("same", "one", lambda i, o, root, k: dist.all_reduce(o[0], **k), "sum"),
    "reduce": ("same", "one", lambda i, o, root, k: dist.reduce(o[0], root, **k), "sum at root"),
    "broadcast": ("same", "one", lambda i, o, root, k: dist.broadcast(o[0], root, **k), "root's"),
    "all_gather": ("one", "list", lambda i, o, root, k: dist.all_gather(o, i[0], **k), "all"),
    "all_gather_into_tensor": (
        "one",
        "whole",
        lambda i, o, root, k: dist.all_gather_into_tensor(o[0], i[0], **k),
        "all",
    ),
    "gather": (
        "one",
        "list",
        lambda i, o, root, k: dist.gather(i[0], at_root(o, root), root, **k),
        "all at root",
    ),
    "scatter": (
        "list",
        "one",
        lambda i, o, root, k: dist.scatter(o[0], at_root(i, root), root, **k),
        "root's part",
    ),
    "reduce_scatter": (
        "list",
        "one",
        lambda i, o, root, k: dist.reduce_scatter(o[0], i, **k),
        "part of sum",
    ),
    "reduce_scatter_tensor": (
        "whole",
        "one",
        lambda i, o, root, k: dist.reduce_scatter_tensor(o[0], i[0], **k),
        "part of sum",
    ),
    "all_to_all": ("list", "list", lambda i, o, root, k: dist.all_to_all(o, i, **k), "parts"),
    "all_to_all_single": (
        "whole",
        "whole",
        lambda i, o, root, k: dist.all_to_all_single(o[0], i[0], **k),
        "parts",
    ),
    "send_recv": ("one", "one", lambda i, o, root, k: pass_round(i[0], o[0]), "previous"),
    "functional.all_reduce": (
        "whole",
        "none",
        lambda i, o, root, k: functional.all_reduce(i[0]),
        "sum",
    ),
    "functional.broadcast": (
        "whole",
        "none",
        lambda i, o, root, k: functional.broadcast(i[0], root),
        "root's",
    ),
    "functional.all_gather": (
        "whole",
        "none",
        lambda i, o, root, k: functional.all_gather(i[0]),
        "all",
    ),
    "functional.reduce_scatter": (
        "whole",
        "none",
        lambda i, o, root, k: functional.reduce_scatter(i[0]),
        "part of sum",
    ),
    "functional.all_to_all_single": (
        "whole",
        "none",
        lambda i, o, root, k: functional.all_to_all_single(i[0]),
        "parts",
    ),
    "functional.copy_to_group": (
        "whole",
        "none",
        lambda i, o, root, k: functional.copy_to_group(i[0]),
        "own",
    ),
}

# None leaves the outputs as they are.
RESULTS = {
    "own": lambda xs, me, root: xs[me],
    "previous": lambda xs, me, root: xs[me - 1],
    "sum": lambda xs, me, root: total(xs),
    "sum at root": lambda xs, me, root: total(xs) if me == root else None,
    "root's": lambda xs, me, root: xs[root],
    "all": lambda xs, me, root: flat(xs),
    "all at root": lambda xs, me, root: flat(xs) if me == root else None,
    "root's part": lambda xs, me, root: xs[root].chunk(len(xs))[me],
    "part of sum": lambda xs, me, root: total(xs).chunk(len(xs))[me],
    "parts": lambda xs, me, root: flat([x.chunk(len(xs))[me] for x in xs]),
}


def at_root(tensors, root):
    return tensors if dist.get_rank() == root else None


def pass_round(outgoing, incoming):
    dist.barrier()  # Messages have no place in the order of collectives.
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.send_recv(outgoing, (rank + 1) % size, incoming, (rank - 1) % size)


def generate(seed, size):
    """Each member's memory, and the steps: a call, its root, and each member's way to make it."""
    rng = random.Random(seed)
    length = rng.choice(LENGTHS)
    generator = torch.Generator().manual_seed(seed)
    memories = torch.randint(1000, (size, 2 * (size + 1) * length + 1), generator=generator)
    views, steps = Views(rng, length, size), []
    for name in rng.choices(list(CALLS), k=STEPS):
        ways = [(*views.operands(*CALLS[name][:2]), rng.random() < 0.7) for _ in range(size)]
        steps.append((name, rng.randrange(size), ways))
    return [memory.clone() for memory in memories], steps


def viewed(memory, layouts):
    return [memory.as_strided(*layout) for layout in layouts]


def reference(memories, steps, rank):
    """Changes the memories, and returns what this rank's functional calls do."""
    returned = []
    for name, root, ways in steps:
        xs = [flat(viewed(memory, way[0])) for memory, way in zip(memories, ways, strict=True)]
        for me, (memory, (_, outputs, _)) in enumerate(zip(memories, ways, strict=True)):
            result = RESULTS[CALLS[name][3]](xs, me, root)
            if not outputs and me == rank:
                returned.append(result)
            elif outputs and result is not None:
                parts = result.chunk(len(outputs))
                for output, part in zip(viewed(memory, outputs), parts, strict=True):
                    output.copy_(part.view(output.shape))
    return returned


def run_program(rank, seed):
    memories, steps = generate(seed, dist.get_world_size())
    memory, returned = memories[rank].clone(), []
    for name, root, ways in steps:
        inputs, outputs, is_async = ways[rank]
        call = CALLS[name][2]
        result = call(viewed(memory, inputs), viewed(memory, outputs), root, {"async_op": is_async})
        if not outputs:
            returned.append(result)
    dist.barrier()
    names = [name for name, _, _ in steps]
    for actual, expected in zip(returned, reference(memories, steps, rank), strict=True):
        assert torch.equal(actual, expected), f"a result of seed {seed}: {names}"
    assert torch.equal(memory, memories[rank]), f"the memory of seed {seed}: {names}"


def run_programs(rank, seeds, seconds=float("inf")):
    """Returns how many ran before rank 0's time was up."""
    deadline = time.monotonic() + seconds
    for count, seed in enumerate(seeds):
        if functional.broadcast(torch.tensor(time.monotonic() > deadline), 0):
            return count
        run_program(rank, seed)
    return len(seeds)
