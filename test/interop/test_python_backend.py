"""A torch.distributed.ProcessGroup written in Python serves scripted models."""

import gc
import threading
import time
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as c10d

import dist_c10d as dist
from conformance.member import Backend, Promise
from conformance.suite import conform
from support import processes
from support.board import wait_until
from support.errors import raises


class DeferredWork(c10d.Work):
    """Ends when its future does."""

    def __init__(self):
        super().__init__()
        self.future = torch.futures.Future()

    def wait(self, timeout=None):
        self.future.wait()
        return True

    def get_future(self):
        return self.future


class Lonely(c10d.ProcessGroup):
    """Pretends that each other member holds 100, and answers from a Python thread, in a while."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.events = []
        self.works = []

    def allreduce(self, tensors, options=None):
        work = DeferredWork()
        self.works.append(weakref.ref(work))
        future = work.future
        threading.Timer(0.05, self.finish, [future, tensors]).start()
        return work

    def finish(self, future, tensors):
        tensors[0].add_(100 * (self.size() - 1))
        future.set_result(tensors)

    def abort(self):
        self.events.append("abort")

    def shutdown(self):
        self.events.append("shutdown")

    def getBackendName(self):
        return "lonely"


def join(backend_class, name="lonely", **options):
    """Makes this process rank 1 of 3. Returns a weak reference to the backend."""
    made = []

    def factory(*arguments):
        backend = backend_class(*arguments)
        made.append(weakref.ref(backend))
        return backend

    dist.register_backend(name, factory)
    dist.init_process_group(name, store=dist.HashStore(), rank=1, world_size=3, **options)
    return made[0]


def blocking(x: torch.Tensor):
    dist.all_reduce(x)
    return x


def through_work(x: torch.Tensor):
    work = dist.ProcessGroup("world").allreduce([x])
    work.wait()
    return work.result()[0]


def through_a_future(x: torch.Tensor):
    return dist.jit.wait(dist.ProcessGroup("world").allreduce([x]).get_future())[0]


def in_a_fork(x: torch.Tensor):
    return dist.jit.wait(dist.jit.fork(blocking, x))


CALLERS = [blocking, through_work, through_a_future, in_a_fork]


def alone(fn, *args):
    """Registering a backend lasts, and a deadlock would too, so each test has a process."""
    with processes.Job(1) as job:
        job.start(0, fn, *args).result(within=30)


def call_from_script(_rank, caller):
    join(Lonely)
    gc.collect()
    assert "lonely" in dist.available_backends()
    assert dist.jit.script(caller)(torch.ones(2)).tolist() == [201, 201]


@pytest.mark.parametrize("caller", CALLERS)
def test_script_waits_for_a_python_thread(caller):
    alone(call_from_script, caller)


def factory_arguments(_rank):
    class Checking(Lonely):
        def __init__(self, store, rank, size, timeout):
            super().__init__(store, rank, size, timeout)
            store.set("key", "value")
            self.arguments = store.get("key"), rank, size, timeout

    backend = join(Checking, timeout=timedelta(seconds=7))
    assert backend().arguments == (b"value", 1, 3, timedelta(seconds=7))
    for taken in "gloo", "SHM", "":
        with raises("InvalidArgument"):
            dist.register_backend(taken, Lonely)


def test_the_factory_gets_a_store_a_rank_a_size_and_a_timeout():
    alone(factory_arguments)


def work_lifetime(_rank):
    class Held(Lonely):
        def finish(self, future, tensors):
            release.wait()
            super().finish(future, tensors)

    release, x = threading.Event(), torch.ones(1)
    backend = join(Held)
    dist.all_reduce(x, async_op=True)
    wait_until(lambda: backend().works, 10, "the call to reach the backend")
    time.sleep(0.05)
    gc.collect()
    (work,) = backend().works
    assert work() is not None

    release.set()
    dist.destroy_process_group()
    assert x.item() == 201
    wait_until(lambda: gc.collect() >= 0 and not (work() or backend()), 10, "both to be let go of")


def test_work_and_backend_live_exactly_as_long_as_they_are_needed():
    alone(work_lifetime)


def scripted_abort():
    dist.ProcessGroup("world").abort()


def scripted_shutdown():
    dist.ProcessGroup("world").shutdown()


def ending(_rank, end, event):
    backend = join(Lonely)()
    dist.jit.script(end)()
    wait_until(lambda: backend.events, 10, event)
    assert backend.events == [event]
    with raises("Aborted" if event == "abort" else "GroupNotFound"):
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("end", "event"), [(scripted_abort, "abort"), (scripted_shutdown, "shutdown")]
)
def test_abort_and_shutdown_reach_the_backend(end, event):
    alone(ending, end, event)


def describe(name: str):
    return dist.get_rank(name), dist.get_world_size(name), dist.get_backend(name)


def overrides(_rank, rank_method, size_method):
    class Overriding(Lonely):
        def __init__(self, *_arguments):
            super().__init__(None, 0, 1, None)

        def getBackendName(self):
            return "overridden"

    setattr(Overriding, rank_method, lambda self: 1)
    setattr(Overriding, size_method, lambda self: 3)
    join(Overriding)
    dist.adopt(Overriding(), "adopted")
    for name in "world", "adopted":
        assert dist.jit.script(describe)(name) == (1, 3, "overridden")
        assert dist.functional.all_reduce(torch.ones(1), group=name).item() == 201


@pytest.mark.parametrize("methods", [("rank", "size"), ("getRank", "getSize")], ids=" and ".join)
def test_an_overridden_rank_size_and_name_are_seen(methods):
    alone(overrides, *methods)


class RaisesAtOnce(Lonely):
    def allreduce(self, tensors, options=None):
        raise ValueError("the cable melted")


class RaisesLater(Lonely):
    def finish(self, future, tensors):
        future.set_exception(ValueError("the cable melted"))


def failing_call(_rank, backend_class, caller):
    join(backend_class)
    with pytest.raises(RuntimeError, match="the cable melted"):
        dist.jit.script(caller)(torch.ones(1))
    dist.destroy_process_group()


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("backend_class", [RaisesAtOnce, RaisesLater])
def test_exceptions_arrive_as_errors(backend_class, caller):
    alone(failing_call, backend_class, caller)


def failing_factories(_rank):
    def broken(*_arguments):
        raise ValueError("no cable")

    dist.register_backend("broken", broken)
    dist.register_backend("odd", lambda *_arguments: 42)
    for name, error in ("broken", ["Unavailable", "no cable"]), ("odd", ["InvalidArgument"]):
        with raises(*error):
            dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
        assert not dist.is_initialized()


def test_a_factory_that_fails_leaves_no_group():
    alone(failing_factories)


class Forwarded(c10d.Work):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def wait(self, timeout=timedelta(0)):
        return self.work.wait(timeout)


class OverGloo(c10d.ProcessGroup):
    """A whole backend: each call goes through Python, and on to stock Gloo."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = c10d.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "over_gloo"


def _forward(method, gloo_method):
    def call(self, *arguments):
        return Forwarded(getattr(self.gloo, gloo_method)(*arguments))

    setattr(OverGloo, method, call)


_COLLECTIVES = ["allgather", "allreduce", "alltoall_base", "broadcast", "reduce", "reduce_scatter"]
for _method in [*_COLLECTIVES, "barrier", "recv", "send"]:
    _forward(_method, _method)
_forward("all_to_all_single", "alltoall_base")  # its name since torch 2.14


def register_and_conform(rank):
    dist.register_backend("over_gloo", OverGloo)
    dist.init_process_group("over_gloo")
    exempt = Promise.ARITHMETIC | Promise.ORDER | Promise.POLLING | Promise.ANY_SOURCE
    conform(rank, Backend("over_gloo", exempt))
    processes.board().meet("done", rank, range(3))


def test_a_python_backend_conforms():
    with processes.Job(3) as job:
        job.start_all(register_and_conform)
        job.results()


class Sending(Lonely):
    def send(self, tensors, dst, tag):
        work = DeferredWork()
        work.future.set_result(tensors)
        return work


def send_what_requires_grad(_rank):
    join(Sending)
    x = torch.ones(1, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tensor in (x.detach(), x, x * 1, x * 1):
            dist.send(tensor, 0)
    return ["cannot tell the receiver" in str(warning.message) for warning in caught]


def test_a_sender_warns_once_where_its_receiver_cannot_mark_a_cut_gradient():
    with processes.Job(1) as job:
        assert job.start(0, send_what_requires_grad).result() == [True]
