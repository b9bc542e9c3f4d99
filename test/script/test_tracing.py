"""torch.jit.trace records the calls themselves, not the values they gave, and checks ranks."""

import pytest
import torch

import dist_c10d as dist
from dist_c10d import functional
from dist_c10d._handles import from_state
from support import processes
from support.errors import raises
from support.models import RowParallel, assert_is_the_whole_layer, frozen, recorded_calls, reloaded


class EveryFunctionalCall(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x):
        x = functional.copy_to_group(x, self.group)
        x = functional.all_reduce(x, "avg", self.group) + x
        x = functional.all_gather(x, 1, self.group, [2, 2]).sin()
        x = functional.reduce_scatter(x, "sum", 1, self.group)
        x = functional.broadcast(x, 1, self.group) * x
        x = functional.all_to_all_single(x, None, None, self.group)
        x = functional.shard_dim_all_to_all(x, 0, 1, self.group)
        x = functional.gather_from_group(x, -1, self.group)
        return functional.reduce_from_group(x, self.group)


def observe(model, x):
    x = x.clone().requires_grad_()
    with recorded_calls() as calls:
        y = model(x)
        y.square().sum().backward()
    return y.tolist(), x.grad.tolist(), calls


def trace_and_compare(rank):
    torch.manual_seed(rank)
    for group in (None, "world", dist.ProcessGroup("world")):
        eager = EveryFunctionalCall(group)
        traced = dist.jit.trace(eager, torch.zeros(2, 2), check_trace=False)
        for model in (traced, reloaded(traced)):
            x = torch.randn(2, 2)
            assert observe(model, x) == observe(eager, x), group


def test_a_trace_gives_the_values_gradients_and_calls_of_eager(backend):
    processes.run(trace_and_compare, 2, backend)


def trace_save_and_rename(rank, folder):
    dist.new_group(name="tp")
    path = folder / f"shard{rank}.pt"
    dist.jit.trace(RowParallel(rank), torch.zeros(6), check_trace=False).save(path)
    dist.destroy_process_group("tp")
    dist.new_group(name="serving")
    assert_is_the_whole_layer(dist.load(path, {"tp": "serving"}))


def test_a_traced_module_keeps_its_handle(tmp_path):
    processes.run(trace_save_and_rename, 2, None, tmp_path)


class Talking(RowParallel):
    def forward(self, x):
        peer, inbox = 1 - self.tp.rank(), torch.empty(6)
        dist.barrier(self.tp)
        dist.send_recv(x, peer, inbox, peer, self.tp)
        dist.all_reduce(inbox.zero_().add_(x), "max", self.tp)
        own = functional.reduce_scatter(inbox, "avg", 0, self.tp)
        rows, _ = functional.exchange(own, torch.tensor([3 * peer, 3 - 3 * peer]), self.tp)
        x = functional.all_gather(rows, 0, self.tp)
        return super().forward(functional.send_recv(x, peer, peer, self.tp))


def test_a_handle_that_knows_its_place_is_traced_with_no_peers(tmp_path):
    for rank in range(2):
        dist.jit.trace(Talking(rank), torch.zeros(6)).save(tmp_path / f"{rank}.pt")
    with raises("GroupNotFound"):
        Talking(0)(torch.zeros(6))

    def serve(rank):
        dist.new_group(name="tp")
        assert_is_the_whole_layer(dist.load(tmp_path / f"{rank}.pt"))

    dist.run_local(serve, 2)


QUESTIONS = {
    "get_rank": lambda group: dist.get_rank(group),
    "get_world_size": lambda group: dist.get_world_size(group),
    "get_group_rank": lambda group: dist.get_group_rank(group, 1),
    "get_global_rank": lambda group: dist.get_global_rank(group, 0),
    "get_process_group_ranks": lambda group: sum(dist.get_process_group_ranks(group)),
}


class Adding(torch.nn.Module):
    def __init__(self, question, group):
        super().__init__()
        self.question = question
        self.group = group

    def forward(self, x):
        return x + self.question(self.group)


def trace_and_regroup(rank):
    """Rank 1 is the last of two, and then alone, which changes every answer."""
    x = torch.zeros(1)
    dist.new_group(name="tp")
    models = []
    for name, answer in zip(QUESTIONS, (rank, 2, 1, 0, 1), strict=True):
        for group in ("tp", dist.ProcessGroup("tp")):
            traced = dist.jit.trace(Adding(QUESTIONS[name], group).eval(), x)
            for model in (traced, reloaded(traced), reloaded(dist.jit.freeze(traced))):
                # The third run is the first optimised one.
                assert [model(x).item() for _ in range(3)] == [answer] * 3
                models.append((name, model))
    dist.destroy_process_group("tp")
    dist.new_group([rank], name="tp")
    if rank == 1:
        for name, model in models:
            with raises("WrongShard", name, "traced"):
                model(x)


def test_a_trace_checks_the_ranks_and_sizes_that_it_was_given():
    processes.run(trace_and_regroup, 2)


def trace_a_mean(rank, path):
    traced = dist.jit.trace(lambda x: x / dist.get_world_size(), torch.ones(1))
    assert traced(torch.tensor([6.0])).item() == 3
    if rank == 0:
        traced.save(path)


def run_a_mean(_rank, path):
    with raises("WrongShard", "get_world_size gave [2]", "gives [3]"):
        dist.load(path)(torch.tensor([6.0]))


def test_a_trace_from_two_ranks_refuses_three(tmp_path):
    processes.run(trace_a_mean, 2, None, str(tmp_path / "mean.pt"))
    processes.run(run_a_mean, 3, None, str(tmp_path / "mean.pt"))


def trace_a_receive(rank):
    x = torch.zeros(1)
    if rank == 0:
        traced = dist.jit.trace(lambda x: x + dist.recv(x), x, check_trace=False)
        assert traced(x).item() == 11
        dist.barrier()
        with raises("WrongShard", "recv gave [1]", "gives [2]"):
            traced(x)
        return
    if rank == 1:
        dist.send(x, 0)
        dist.send(x + 10, 0)
    dist.barrier()
    if rank == 2:
        dist.send(x, 0)


def test_a_trace_checks_the_sender_that_it_was_given():
    processes.run(trace_a_receive, 3)


def trace_a_message_between_known_members(rank):
    class Passing(torch.nn.Module):
        def __init__(self, source):
            super().__init__()
            state = ["world", "v3", f"rank={rank}", "size=2", "members=0,1"]
            self.group, self.source = from_state(state), source

        def forward(self, x):
            if rank == 0:
                dist.send(x, group=self.group, group_dst=1, timeout_ms=5000)
            else:
                dist.recv(x, group=self.group, group_src=self.source, timeout_ms=5000)
            return x

    if rank == 1:
        with raises("InvalidArgument", "as the source"):
            dist.jit.trace(Passing(None), torch.zeros(1))
    return dist.jit.trace(Passing(0), torch.zeros(1))(torch.tensor([7.0 + rank])).item()


def test_tracing_a_receive_waits_for_no_send_that_tracing_skips():
    assert processes.run(trace_a_message_between_known_members, 2) == [7, 7]


def trace_what_cannot_be_checked(_rank):
    questions = [lambda _: dist.world_info().size, lambda _: dist.frontend().get_rank()]
    for group in (dist.ProcessGroup("world"), dist.new_group()):
        for question in questions:
            with pytest.raises(
                RuntimeError, match=r"Tracer cannot set|not part of the active trace"
            ):
                dist.jit.trace(Adding(question, group), torch.zeros(1))


def test_a_rank_or_a_size_that_no_op_gives_cannot_be_traced():
    processes.run(trace_what_cannot_be_checked, 1)


class AskingEverything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tp = dist.ProcessGroup("tp")

    def forward(self) -> list[int]:
        of_methods = [self.tp.rank(), self.tp.size(), self.tp.ranks()[0]]
        return of_methods + [  # noqa: RUF005 - TorchScript cannot unpack
            dist.get_rank("tp"),
            dist.get_world_size(self.tp),
            dist.get_group_rank("tp", dist.get_rank()),
            dist.get_global_rank(self.tp, 0),
            dist.get_process_group_ranks("tp")[0],
        ]


def freeze_and_regroup(rank):
    dist.new_group(name="tp")
    model = dist.jit.optimize_for_inference(frozen(AskingEverything()))
    assert [model() for _ in range(3)] == [[rank, 2, 0, rank, 2, rank, 0, 0]] * 3
    dist.destroy_process_group("tp")
    dist.new_group([rank], name="tp")
    assert model() == [0, 1, rank, 0, 1, 0, rank, rank]


def test_freezing_bakes_in_no_rank_or_size():
    processes.run(freeze_and_regroup, 2)


READERS = {
    "tolist": lambda counts: counts.tolist(),
    "item": lambda counts: [counts[0].item(), counts[1].item()],
    "int": lambda counts: [int(count) for count in counts],
    "numpy": lambda counts: list(map(int, counts.numpy())),
    "tensors": list,
}
SPLITTING = {
    "functional": lambda x, sizes, group: functional.all_to_all_single(x, sizes, sizes, group),
    "in place": lambda x, sizes, g: dist.all_to_all_single(x * 0, x, sizes, sizes, g) or x,
    "reduce_scatter": lambda x, sizes, group: functional.reduce_scatter(x, "sum", 0, group, sizes),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("call", SPLITTING)
def test_splits_that_were_read_from_a_tensor_cannot_be_traced(call):
    group, x, counts = dist.ProcessGroup("absent", 0, 2), torch.ones(4), torch.tensor([1, 3])
    for read in READERS.values():
        with raises("InvalidArgument", "read from a tensor"):
            dist.jit.trace(lambda x, n, read=read: SPLITTING[call](x, read(n), group), (x, counts))
    constant = dist.jit.trace(lambda x: SPLITTING[call](x.view(x.size(0)), [1, 3], group), x)
    assert "dist_c10d::" in str(constant.graph)
