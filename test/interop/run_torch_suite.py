"""Runs the collective tests that ship inside torch against the "dist_c10d" backend, on 3 ranks.

    tools/dev run python test/interop/run_torch_suite.py [-k PATTERN]

They run from where torch installed them, and need the package `expecttest`.
"""

import importlib
import multiprocessing
import os
import re
import tempfile
import unittest

import dist_c10d  # noqa: F401 - registers the backend

COLLECTIVE = re.compile(
    "gather|reduce|scatter|all_to_all|barrier|broadcast|send|recv|group|get_|ParallelCPU"
)
NEEDS_A_GPU = re.compile("cuda|nccl|ddp|SyncBatchNorm")


def import_suite(folder):
    """The suite decides at import what to skip, by backend name. We take on all that Gloo runs."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD=f"file://{folder}/store")
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    suite.BACKEND = os.environ["BACKEND"] = "dist_c10d"
    return suite


def case_for_our_backend(suite):
    class OurBackend(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Spawning would import the suite again for each rank of each test.
            self._start_processes(multiprocessing.get_context("fork").Process)

    for name in unittest.defaultTestLoader.getTestCaseNames(OurBackend):
        test = getattr(OurBackend, name)
        if getattr(test, "__unittest_skip_why__", "").startswith("Only MPI supports"):
            setattr(OurBackend, name, test.__wrapped__)
    return OurBackend


class CollectiveTests(unittest.TestLoader):
    def getTestCaseNames(self, case):
        names = super().getTestCaseNames(case)
        return [name for name in names if COLLECTIVE.search(name) and not NEEDS_A_GPU.search(name)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        OurBackend = case_for_our_backend(import_suite(folder))
        unittest.main(testLoader=CollectiveTests(), verbosity=2)
