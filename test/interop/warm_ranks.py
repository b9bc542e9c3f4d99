"""Jobs for tests that compile or train, whose processes would each spend seconds importing Dynamo.

A job runs a module's checks one after another, and each is reported as a test of its own. A check
that fails may have left its peers anywhere, so the next one gets a new job.
"""

import itertools

import pytest

import dist_c10d as dist
from support import processes
from support.board import wait_until

PATIENCE_SECONDS = 500


def _serve(rank, set_up):
    set_up(rank)
    board = processes.board()
    for turn in itertools.count():
        check, args = board.read(f"check{turn}", PATIENCE_SECONDS)
        check(rank, *args)
        board.post(f"passed{turn}.{rank}")


class WarmRanks:
    def __init__(self, world_size, set_up):
        self._world_size = world_size
        self._set_up = set_up
        self._job = None

    def check(self, fn, *args):
        """Runs `fn(rank, *args)` on every rank."""
        if self._job is None:
            self._job, self._turns = processes.Job(self._world_size), itertools.count()
            self._job.start_all(_serve, self._set_up)
        job, turn = self._job, next(self._turns)

        def passed():
            return all(job.board.has(f"passed{turn}.{rank.rank}") for rank in job.processes)

        def ended():
            return [rank for rank in job.processes if rank.is_done()]

        try:
            job.board.post(f"check{turn}", (fn, args))
            wait_until(lambda: passed() or ended(), PATIENCE_SECONDS, fn.__name__)
            for rank in ended():
                rank.result()
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._job:
            self._job.__exit__()
            self._job = None


def initialise(_rank):
    dist.init_process_group()


def fixture(world_size, set_up):
    """A fixture for one module, whose processes start with `set_up(rank)`."""

    @pytest.fixture(scope="module")
    def warm_ranks():
        ranks = WarmRanks(world_size, set_up)
        yield ranks
        ranks.close()

    return warm_ranks
