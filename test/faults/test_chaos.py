"""Short runs of chaos.py."""

import chaos
import pytest

from support import gpus


def test_a_short_chaos_run():
    plans, failures = chaos.run(rounds=20, seed=0, jobs=2)
    assert not failures, "\n".join(failures)
    assert {plan.fault for plan in plans} == set(chaos.ERRORS)
    assert any(plan.in_rendezvous for plan in plans)


@pytest.mark.gpu
@pytest.mark.deadline(900)
def test_a_chaos_run_on_gpus():
    # Real CUDA takes seconds to start in each process.
    plans, failures = chaos.run(rounds=200 if gpus.is_double() else 10, seed=0, jobs=3, cuda=True)
    assert not failures, "\n".join(failures)
    assert {"nccl", "auto"} <= {plan.backend for plan in plans}
