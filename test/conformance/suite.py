"""All the checks, for any process or thread that has a live group."""

from . import (  # noqa: F401 - importing them adds their checks
    aliasing,
    arithmetic,
    autograd_rules,
    messages,
    refusals,
    sampling,
    works,
)
from .member import Member
from .registry import CHECKS


def checks_for(backend):
    return [check for check in CHECKS if backend.keeps(check.needs)]


def conform(_rank, backend):
    """Runs every check that binds the backend. Every member of `backend.group` calls this."""
    member = Member(backend)
    for check in checks_for(backend):
        check.run(member)
        member.assert_in_step()
