"""A short run of chaos.py."""

import chaos


def test_a_short_chaos_run():
    plans, failures = chaos.run(rounds=20, seed=0, jobs=2)
    assert not failures, "\n".join(failures)
    assert {plan.fault for plan in plans} == set(chaos.ERRORS)
    assert any(plan.in_rendezvous for plan in plans)
