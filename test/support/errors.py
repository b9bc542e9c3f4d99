"""Expecting one of the library's errors."""

import contextlib

import pytest


@contextlib.contextmanager
def raises(kind, *fragments):
    """Expects an error of this kind, whose message holds every fragment."""
    with pytest.raises(RuntimeError, match=rf"\[dist_c10d:{kind}\]") as caught:
        yield caught
    for fragment in fragments:
        assert fragment in str(caught.value), f"{fragment!r} is not in: {caught.value}"
