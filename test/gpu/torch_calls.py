"""The conformance suite's calls, made through torch.distributed on what stock NCCL takes."""

import itertools
import random

import torch
import torch.distributed as c10d

from conformance import calls
from conformance.member import Backend, Promise
from conformance.sampling import draw_case
from conformance.trial import Trial

DTYPES = [
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
EVEN_ONLY = [calls.gather, calls.scatter]
CALLS = [
    *EVEN_ONLY,
    calls.broadcast,
    calls.all_reduce,
    calls.all_reduce_coalesced,
    calls.reduce,
    calls.all_gather,
    calls.all_gather_into_tensor,
    calls.reduce_scatter,
    calls.reduce_scatter_tensor,
    calls.all_to_all,
    calls.all_to_all_single,
    calls.pass_round_the_ring,
]


class TorchMember:
    backend = Backend("nccl", Promise.ARITHMETIC, ops=("sum", "avg", "product", "min", "max"))
    device = "cuda"

    def __init__(self):
        self.rank, self.size = c10d.get_rank(), c10d.get_world_size()
        self.ranks = list(range(self.size))
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size


def send_recv(sent, recv_tensor, dst, src):
    ops = [c10d.P2POp(c10d.irecv, recv_tensor, src), c10d.P2POp(c10d.isend, sent, dst)]
    for work in c10d.batch_isend_irecv(ops):
        work.wait()


class TorchTrial(Trial):
    def invoke(self, function, *args, **kwargs):
        if self.case.op:
            kwargs["op"] = getattr(c10d.ReduceOp, self.case.op.upper())
        name = function.__name__
        return (send_recv if name == "send_recv" else getattr(c10d, name))(*args, **kwargs)

    def await_later(self, work):
        work.wait()


def make_every_call(_rank):
    member, rng = TorchMember(), random.Random(0)
    for call, dtype, shape in itertools.product(CALLS, DTYPES, [(3, 5), (50_001,)]):
        fixed = {"shape": shape, "layouts": ("contiguous", "offset"), "global_ranks": True}
        if call in EVEN_ONLY:
            fixed["uneven"] = False
        case = draw_case(rng, member.backend, member.size, call, [dtype], stacked=False, **fixed)
        TorchTrial(member, case).finish()
