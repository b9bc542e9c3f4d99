"""Runs the whole of torch's own `distributed_test` on the "dist_c10d" backend, or on stock Gloo.

    tools/dev run python test/interop/run_torch_suite.py [--backend gloo] [PATTERN]

The tests run from where torch installed them, and need the package `expecttest`. Most DDP tests
need GPUs, or the CUDA double in LD_PRELOAD. Each runs on the
fewest ranks that it accepts. One that does not pass on our backend is also run on stock Gloo. The
exit status is 1 if any passes only there, unless it fails just on an error's wording.
"""

import argparse
import collections
import functools
import importlib
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path
from typing import NamedTuple

import torch

import dist_c10d  # noqa: F401 - registers the backend

SUITE = "torch.testing._internal.distributed.distributed_test"
WORLD_SIZES = (2, 4, 8)
WANTS_OTHER_SIZE = re.compile("world ?size", re.IGNORECASE)


class LikeGloo(str):
    """A backend's name, for tests that build their model only if it equals one that they know."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


@functools.cache
def load_suite(world_size):
    """The suite decides at import what to skip, by size and backend. We take all that Gloo runs."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size))
    spec = importlib.util.find_spec(SUITE)
    suite = sys.modules[SUITE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(suite)

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def assertRaisesRegex(self, kind, pattern, *args, **kwargs):
            pattern = "" if self.accepts_any_wording else pattern
            return super().assertRaisesRegex(kind, pattern, *args, **kwargs)

        def setUp(self):
            super().setUp()
            # Spawning would import the suite again for each rank of each test.
            self._start_processes(multiprocessing.get_context("fork").Process)

    for name in unittest.defaultTestLoader.getTestCaseNames(Case):
        test = getattr(Case, name)
        if getattr(test, "__unittest_skip_why__", "").startswith("Only MPI supports"):
            test.__unittest_skip__ = False
    return suite, Case


def run(name, backend, world_size, any_wording=False):
    suite, case = load_suite(world_size)
    sys.modules[SUITE] = suite  # Where pickle finds the classes of the objects that tests send.
    suite.BACKEND = LikeGloo(backend)
    case.accepts_any_wording = any_wording
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(world_size))
    Path(suite.INIT_METHOD.removeprefix("file://")).unlink(missing_ok=True)
    result = unittest.TestResult()
    unittest.TestSuite([case(name)]).run(result)
    for _, traceback in result.errors + result.failures:
        return Outcome("failed", traceback)
    for _, reason in result.skipped:
        return Outcome("skipped", reason)
    return Outcome("passed")


def judge(name, backend):
    """Runs one test and prints its outcome. Returns the heading to count it under."""
    for world_size in WORLD_SIZES:
        outcome = run(name, backend, world_size)
        if outcome.verdict != "skipped" or not WANTS_OTHER_SIZE.search(outcome.detail):
            break
    heading = outcome.verdict
    if backend != "gloo" and heading != "passed":
        heading += f", and {run(name, 'gloo', world_size).verdict} on Gloo"
    if heading == "failed, and passed on Gloo":
        is_worded_otherwise = "does not match" in outcome.detail
        if is_worded_otherwise and run(name, backend, world_size, True).verdict == "passed":
            heading, outcome = "failed only on the wording of an error", Outcome("failed")
    print(f"{name} ({world_size} ranks): {heading}. {outcome.detail}", flush=True)
    return heading


def prepare_to_fork():
    # Once this process had counted the GPUs itself, its children could not use them.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        gpus = pool.apply(torch.cuda.device_count)
    # Each test's set-up asks for Triton, which would start CUDA here. The answer is cached.
    torch._C._cuda_getDeviceCount = lambda: 0
    importlib.import_module("torch.utils._triton").has_triton()
    torch._C._cuda_getDeviceCount = lambda: gpus
    importlib.import_module("torch._dynamo")  # Or each rank that trains would.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["dist_c10d", "gloo"], default="dist_c10d")
    parser.add_argument("pattern", nargs="?", default="", help="run the tests that match it")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DISTRIBUTED_TESTS_DEFAULT_TIMEOUT="150")
    prepare_to_fork()

    names = unittest.defaultTestLoader.getTestCaseNames(load_suite(WORLD_SIZES[0])[1])
    counts = collections.Counter(
        judge(name, arguments.backend) for name in names if re.search(arguments.pattern, name)
    )
    for heading, count in counts.most_common():
        print(f"{count:4} {heading}")
    return any(heading == "failed" or heading.endswith("passed on Gloo") for heading in counts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INIT_METHOD"] = f"file://{folder}/store"
        sys.exit(main())
