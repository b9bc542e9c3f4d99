import pytest

import dist_c10d as dist

from .backends import BACKENDS
from .member import Member
from .suite import checks_for, conform

ON_THREADS = [
    pytest.param(backend, check, size, id=f"{backend.name}-{check.run.__name__}-{size}")
    for backend in BACKENDS
    if backend.launch is None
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
