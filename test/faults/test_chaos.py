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


@pytest.mark.gpu
@pytest.mark.deadline(900)
def test_a_chaos_run_on_gpus():
    # Real CUDA takes seconds to start in each process.
    plans, failures = chaos.run(rounds=60 if gpus.is_double() else 10, seed=0, jobs=3, cuda=True)
    assert not failures, "\n".join(failures)
    assert {"nccl", "auto"} <= {plan.backend for plan in plans}
