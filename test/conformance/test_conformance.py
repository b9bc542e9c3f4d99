import pytest

import dist_c10d as dist
from support import processes

from .backends import BACKENDS
from .member import Member
from .suite import checks_for, conform

ON_THREADS = [
    pytest.param(
        backend,
        check,
        size,
        id=f"{backend.name}-{check.run.__name__}-{size}",
        marks=[pytest.mark.on_request] * (backend.name == "ucx"),
    )
    for backend in BACKENDS
    if backend.launch is None and "+" not in backend.name
    for check in checks_for(backend)
    for size in check.world_sizes
]


@pytest.mark.parametrize(("backend", "check", "world_size"), ON_THREADS)
def test_on_threads(backend, check, world_size):
    def run_check(_rank):
        member = Member(backend)
        check.run(member)
        member.assert_in_step()

    dist.run_local(run_check, world_size, backend.name)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_on_three_processes(backend):
    backend.on_processes(conform, 3)


@pytest.mark.on_request
@pytest.mark.deadline(900)
@pytest.mark.parametrize("placement", ["0011", "0101", "01112", "001122"])
@pytest.mark.parametrize(
    "backend", [backend for backend in BACKENDS if "+" in backend.name], ids=lambda b: b.name
)
def test_on_hosts(backend, placement):
    hosts = [int(host) for host in placement]
    processes.run(conform, len(hosts), backend.name, backend, placement=hosts, within=880)
