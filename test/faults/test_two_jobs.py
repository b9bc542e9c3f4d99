"""Processes that have one key, but belong to different jobs or run different releases."""

import contextlib
import functools
import struct
import time
from datetime import timedelta

import proc_files
import pytest
import torch
from remote_ranks import Rank, Ranks, join, processes_of, total

import dist_c10d as dist
from support import processes
from support.board import wait_until

ONLY_RANKS = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])
JOBS = {
    "DIST_C10D_JOB": lambda job, _: {"DIST_C10D_JOB": job},
    "torchrun": lambda job, _: {"TORCHELASTIC_RUN_ID": job},
    "Open MPI": lambda job, rank: (
        ONLY_RANKS
        | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": job}
    ),
    "RANK from srun's": lambda job, rank: {
        "SLURM_PROCID": rank,
        "SLURM_NTASKS": 2,
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": 0,
    },
}


def sum_of(value):
    return dist.functional.all_reduce(torch.tensor(value)).item()


def test_a_rank_of_another_job_at_the_same_port_is_refused_whoever_names_the_jobs():
    # Side by side, since each refusal takes two seconds.
    with contextlib.ExitStack() as stack:
        jobs = []
        for variables in JOBS.values():
            ranks = stack.enter_context(processes_of(2, functools.partial(variables, 41)))
            other = Rank(ranks[0].job, 1, variables(42, 1))
            jobs.append((ranks, ranks[0].start(join, None), other.start(join, None)))
        for ranks, first, other in jobs:
            other.fail_with("StoreError", ranks[0].label, "41", "42", "port")
            ranks[1].run(join, None)
            first.value()
            assert ranks.run(total) == [11, 11]


def test_two_jobs_in_one_file_make_two_worlds(tmp_path):
    url = f"file://{tmp_path}/store"
    with processes.Job(2) as job:
        a0, b1, b0, a1 = (
            Rank(job, rank, {"DIST_C10D_JOB": name})
            for name, rank in [("a", 0), ("b", 1), ("b", 0), ("a", 1)]
        )
        early = Ranks([a0, b1]).start(join, None, init_method=url).blocked(2.5)
        Ranks([b0, a1]).run(join, None, init_method=url)
        early.values()
        calls = [rank.start(sum_of, 10**i) for i, rank in enumerate([a0, a1, b0, b1])]
        assert [call.value() for call in calls] == [11, 11, 1100, 1100]


@pytest.mark.parametrize("replaced", [0, 1])
def test_a_replacement_that_is_started_by_hand_needs_no_job_name(replaced):
    with processes_of(2, {"TORCHELASTIC_RUN_ID": "mine"}) as ranks:
        ranks.run(join, None)
        ranks[replaced].kill()
        rebuilding = ranks[1 - replaced].start(lambda: dist.ProcessGroup("world").rebuild())
        ranks[replaced] = Rank(ranks[0].job, replaced)
        ranks[replaced].run(join, None)
        rebuilding.value()
        assert ranks.run(total) == [11, 11]


def record(*fields):
    """As members encode them."""
    return b"".join(
        struct.pack("<q", field) if isinstance(field, int) else record(len(field)) + field
        for field in fields
    )


INVITATION = "dist_c10d/world/invitation"
OURS = f"{dist.__version__} (protocol 1)"


def open_store(port, is_master):
    return torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=is_master, wait_for_workers=False
    )


@pytest.mark.parametrize("release", ["7.1.0", "0.2.0"])
def test_a_rank_0_of_another_release_is_named(release):
    with processes_of(2) as ranks:
        store = open_store(ranks[0].job.port, is_master=True)
        call = ranks[1].start(join, None)
        for beat in range(200):
            later = record(99, release.encode(), 1234, beat, b"unknown", b"unknown")
            store.set(INVITATION, b"0123456789abcdef" if release == "0.2.0" else later)
            time.sleep(0.05)
            if not call.is_running():
                break
        call.fail_with("StoreError", f"runs dist_c10d {release}", OURS)


@pytest.mark.parametrize("release", ["7.1.0", "0.2.0"])
def test_rank_0_names_the_release_of_a_rank_that_could_not_join(release):
    with processes_of(2) as ranks:
        call = ranks[0].start(join, None, timeout=timedelta(seconds=1.5))
        wait_until(lambda: proc_files.listeners(ranks[0].pid), 30, "the store")
        store = open_store(ranks[0].job.port, is_master=False)
        for _ in range(10):
            invitation = store.get(INVITATION)
            (length,) = struct.unpack_from("<q", invitation, 8)
            (meeting,) = struct.unpack_from("<q", invitation, 16 + length)
            if release == "0.2.0":
                prefix = invitation.replace(b"%", b"%25").replace(b"/", b"%2F")
                store.add(b"dist_c10d/world/" + prefix + b"/arrivals", 1)
            else:
                store.set(f"dist_c10d/world/{meeting:016x}/outsider", record(99, b"7.1.0", 0))
            time.sleep(0.05)
        call.fail_with("StoreError", "rank 1", f"with dist_c10d {release}", OURS)
