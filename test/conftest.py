"""Gives every test a deadline, and holds back the tests that cannot run or were not asked for.

pytest puts this folder on sys.path, which is what makes `support` importable.
"""

import faulthandler
import math
import os
import secrets
import signal
import sys

import pytest

pytest.register_assert_rewrite("support", "conformance")

DEFAULT_DEADLINE_SECONDS = 120
# How long a test gets to unwind after its deadline, before the whole run is ended.
GRACE_SECONDS = 30

terminal = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption(
        "--on-request", action="store_true", help="also run the slow and memory-hungry tests"
    )


def pytest_configure(config):
    # So that no test reads or makes the key in the home folder.
    os.environ["DIST_C10D_KEY"] = secrets.token_hex(16)
    config.addinivalue_line("markers", "deadline(seconds): fail the test once it has run this long")
    config.addinivalue_line("markers", "on_request: run the test only with --on-request")
    config.addinivalue_line("markers", "gpu: needs a GPU, or the double in its place")
    config.addinivalue_line("markers", "double: needs what only the double can do")
    config.addinivalue_line("markers", "measures_memory: needs the ordinary allocator")
    config.addinivalue_line("filterwarnings", r"ignore:`torch\.jit\.\w+` is deprecated")
    config.addinivalue_line("filterwarnings", "ignore:ComplexHalf support is experimental")
    # While a test runs, descriptor 2 is a capture file that nobody reads after an _exit.
    config.stash[terminal] = os.dup(sys.__stderr__.fileno())
    config.add_cleanup(lambda: os.close(config.stash[terminal]))


def _reasons_to_skip(config):
    """By marker."""
    from support import gpus

    if not config.getoption("--on-request"):
        yield "on_request", "runs only with --on-request"
    if not gpus.nccl_can_run():
        yield "gpu", "needs a GPU and a build with NCCL; `tools/dev test --double` needs no GPU"
    if not gpus.is_double():
        yield "double", "needs the CUDA double: `tools/dev test --double`"
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        yield "measures_memory", "AddressSanitizer holds on to freed memory"


def pytest_collection_modifyitems(config, items):
    for marker, reason in _reasons_to_skip(config):
        for item in items:
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def _within_deadline(item):
    marker = item.get_closest_marker("deadline")
    seconds = math.ceil(marker.args[0]) if marker else DEFAULT_DEADLINE_SECONDS

    def expire(_signal, _frame):
        faulthandler.dump_traceback(sys.__stderr__)
        pytest.fail(f"still running at its deadline of {seconds} s")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    # Python runs no signal handler while it is stuck in native code.
    faulthandler.dump_traceback_later(
        seconds + GRACE_SECONDS, exit=True, file=item.config.stash[terminal]
    )
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _within_deadline


@pytest.fixture(params=["gloo", "shm"])
def backend(request):
    """Each backend on which every promise about values and failure holds."""
    return request.param
