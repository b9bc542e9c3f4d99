"""Short runs of chaos.py."""

import chaos
import pytest

from support import gpus


@pytest.mark.deadline(300)
def test_a_short_chaos_run():
    plans, failures = chaos.run(rounds=60, seed=0, jobs=2)
    assert not failures, "\n".join(failures)
    assert {plan.fault for plan in plans} == set(chaos.ERRORS)
    assert {plan.moment for plan in plans} == {"work", "rendezvous", "new_group"}
    assert any(plan.dies_too for plan in plans)
    assert any(plan.dies_in_recovery for plan in plans)


@pytest.mark.deadline(300)
@pytest.mark.parametrize("backend", ["shm+gloo", "shm+ucx"])
def test_a_short_chaos_run_on_two_hosts(backend):
    _, failures = chaos.run(rounds=8, seed=0, jobs=2, backend=backend)
    assert not failures, "\n".join(failures)


LONG = [pytest.mark.on_request, pytest.mark.double]


@pytest.mark.gpu
@pytest.mark.deadline(900)
@pytest.mark.parametrize(
    ("rounds", "size"),
    [(40, None), pytest.param(200, None, marks=LONG), pytest.param(20, 20, marks=LONG)],
)
def test_a_chaos_run_on_gpus(rounds, size):
    # Real CUDA takes seconds to start in each process.
    rounds = rounds if gpus.is_double() else 10
    plans, failures = chaos.run(rounds, seed=0, jobs=1 if size else 3, cuda=True, size=size)
    assert not failures, "\n".join(failures)
    assert {"nccl", "auto"} <= {plan.backend for plan in plans}
