"""Runs the collective tests that ship inside torch against the "dist_c10d" backend.

    tools/dev run python test/interop/run_torch_suite.py [-k PATTERN]

They run from where torch installed them, and need the package `expecttest`. There are 8 ranks, the
fewest at which the tests of subgroups run. Those that expect Gloo's wording of a timeout fail.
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
# These need a GPU, or build their model only for backends that they know by name.
LEFT_OUT = re.compile("cuda|nccl|ddp|SyncBatchNorm|no_sync")


def import_suite(folder):
    """The suite decides at import what to skip, by backend name. We take on all that Gloo runs."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE="8", INIT_METHOD=f"file://{folder}/store")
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
            test.__unittest_skip__ = False
    return OurBackend


class CollectiveTests(unittest.TestLoader):
    def getTestCaseNames(self, case):
        names = super().getTestCaseNames(case)
        return [name for name in names if COLLECTIVE.search(name) and not LEFT_OUT.search(name)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        OurBackend = case_for_our_backend(import_suite(folder))
        unittest.main(testLoader=CollectiveTests(), verbosity=2)
