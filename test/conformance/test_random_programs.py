import pytest

from support import processes

from .random_programs import run_programs

# A backend, and each rank's host.
JOBS = [
    ("shm", [0, 0]),
    ("shm", [0, 0, 0]),
    ("gloo", [0, 0, 0]),
    ("shm+gloo", [0, 0, 1]),
    ("shm+ucx", [0, 1, 1, 0]),
]
on_each_job = pytest.mark.parametrize(
    ("backend", "hosts"), JOBS, ids=[f"{b}-{''.join(map(str, hosts))}" for b, hosts in JOBS]
)


def run(backend, hosts, *arguments):
    placement = hosts if any(hosts) else None
    return processes.run(
        run_programs, len(hosts), backend, *arguments, placement=placement, within=200
    )


@on_each_job
def test_a_few(backend, hosts):
    assert run(backend, hosts, range(60)) == [60] * len(hosts)


@on_each_job
@pytest.mark.on_request
@pytest.mark.deadline(220)
def test_for_two_minutes(backend, hosts):
    count = run(backend, hosts, range(60, 10**9), 120)[0]
    print(f"{count} programs")
    assert count > 60
