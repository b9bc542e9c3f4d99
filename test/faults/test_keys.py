"""Who shares a key with whom: with no set-up, by a file, and by DIST_C10D_KEY."""

import os
import stat
import subprocess
from datetime import timedelta

import pytest
from namespaces import CLONE_NEWNS, libc, need_namespaces, two_hosts
from remote_ranks import Rank, Ranks, join, me, processes_of, total

import dist_c10d as dist
from support import processes

NO_KEY = {"DIST_C10D_KEY": None}
KEY_FILE = ".dist_c10d_key"


def home_with(folder, key=None, mode=0o600):
    folder.mkdir()
    if key is not None:
        (folder / KEY_FILE).write_bytes(key)
        (folder / KEY_FILE).chmod(mode)
    return folder


def move_into(home):
    os.environ["HOME"] = str(home)


def assert_job_works(ranks):
    assert ranks.run(total) == [111] * 3
    ranks[1:].run(dist.new_group, [1, 2], name="without rank 0")
    assert ranks[1:].run(total, "without rank 0") == [110] * 2
    ranks.run(lambda: dist.ProcessGroup("world").rebuild())
    assert ranks.run(total) == [111] * 3


def test_hosts_that_share_a_home_folder_make_one_private_key(tmp_path):
    with two_hosts(HOME=tmp_path, **NO_KEY) as ranks:
        ranks.run(os.umask, 0)
        ranks.run(join, None)
        assert_job_works(ranks)
        (file,) = tmp_path.iterdir()
        assert (file.name, stat.S_IMODE(file.stat().st_mode)) == (KEY_FILE, 0o600)
        key = file.read_text()
        assert len(bytes.fromhex(key)) == 32

        ranks.run(dist.destroy_process_group)
        ranks.run(join, None)
        assert file.read_text() == key


def mount_read_only(folder):
    libc("unshare", CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "tmpfs", folder], check=True)


@pytest.mark.parametrize("homes", ["missing", "one of each"])
def test_one_host_needs_no_home_folder(homes, tmp_path):
    kinds = ["missing", "read-only", "separate"] if homes == "one of each" else [homes] * 3
    if "read-only" in kinds:
        need_namespaces()
    with processes_of(3, lambda rank: NO_KEY | {"HOME": tmp_path / str(rank)}) as ranks:
        for rank, kind in zip(ranks, kinds, strict=True):
            if kind != "missing":
                home = home_with(tmp_path / str(rank.rank))
            if kind == "read-only":
                rank.run(mount_read_only, home)
        ranks.run(join, None)
        assert_job_works(ranks)


@pytest.mark.parametrize("replaced", [0, 1])
def test_a_replacement_needs_no_home_folder_either(replaced, tmp_path):
    env = NO_KEY | {"HOME": tmp_path / "missing"}
    with processes_of(2, env) as ranks:
        ranks.run(join, None)
        ranks[replaced].kill()
        rebuilding = ranks[1 - replaced].start(lambda: dist.ProcessGroup("world").rebuild())
        ranks[replaced] = Rank(ranks[0].job, replaced, env)
        ranks[replaced].run(join, None)
        rebuilding.value()
        assert ranks.run(total) == [11, 11]


def test_a_host_with_a_home_folder_of_its_own_is_told_what_to_do_while_the_job_waits(tmp_path):
    first, second = home_with(tmp_path / "first"), home_with(tmp_path / "second")
    with two_hosts(HOME=first, **NO_KEY) as ranks:
        waiting = ranks[:2].start(join, None)
        ranks[2].run(move_into, second)
        advice = [ranks[0].label, "DIST_C10D_KEY", f"~/{KEY_FILE}"]
        ranks[2].start(join, None).fail_with("StoreError", str(second / KEY_FILE), *advice)
        ranks[2].run(move_into, tmp_path / "missing")
        ranks[2].start(join, None).fail_with("StoreError", "has no key", "No such file", *advice)
        waiting.blocked()

        # As an editor on Windows would save it.
        copy = b"\xef\xbb\xbf" + (first / KEY_FILE).read_bytes().strip() + b"\r\n"
        ranks[2].run(move_into, home_with(tmp_path / "copy", copy))
        ranks[2].run(join, None)
        waiting.values()
        assert_job_works(ranks)


def test_the_variable_comes_before_the_file_and_means_the_same(tmp_path):
    home = home_with(tmp_path / "home", b"open sesame\n")
    with two_hosts(DIST_C10D_KEY=" open sesame\r", HOME=home_with(tmp_path / "unused")) as ranks:
        ranks[2].run(lambda: os.environ.update(DIST_C10D_KEY="", HOME=str(home)))
        ranks.run(join, None)
        assert_job_works(ranks)
    assert list((tmp_path / "unused").iterdir()) == []


def test_a_chosen_key_binds_the_users_own_processes_too(tmp_path):
    with processes.Job(2) as job:
        first = Rank(job, 0, {"DIST_C10D_KEY": "right"}).start(join, None)
        others = Ranks(
            Rank(job, 1, {"DIST_C10D_KEY": key, "HOME": tmp_path}) for key in ("wrong", None)
        )
        for error in others.start(join, None).fail_with("StoreError", "DIST_C10D_KEY"):
            assert "right" not in error.message and "wrong" not in error.message
        assert first.is_running()
        second = Rank(job, 1, {"DIST_C10D_KEY": "right"})
        second.run(join, None)
        first.value()
        assert Ranks([first.rank, second]).run(total) == [11, 11]


def test_both_sides_mention_the_key_when_time_is_up_first():
    with processes_of(2, lambda rank: {"DIST_C10D_KEY": rank}) as ranks:
        calls = ranks.start(lambda: join(None, timeout=timedelta(seconds=[1.5, 1][me.rank])))
        calls[0].fail_with("StoreError", "rank 1", "a process with another key")
        calls[1].fail_with("StoreError", "does not share this process's key")


@pytest.mark.parametrize(
    ("key", "mode", "complaint"),
    [
        (b"secret", 0o640, "chmod 600"),
        (b"secret", 0o602, "chmod 600"),
        (b" \r\n", 0o600, "is empty"),
        (b"x" * 5000, 0o600, "too long"),
    ],
    ids=["readable", "writable", "empty", "long"],
)
def test_a_key_file_that_is_no_secret_is_refused(key, mode, complaint, tmp_path):
    home = home_with(tmp_path / "my\nhome", key, mode)
    with processes_of(2, NO_KEY | {"HOME": home}) as ranks:
        ranks.start(join, None).fail_with("InvalidArgument", f"my\\u000ahome/{KEY_FILE}", complaint)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give files away")
def test_the_key_of_the_user_whose_home_folder_it_is_stays_theirs(tmp_path):
    home = home_with(tmp_path / "home", b"theirs")
    for path in home, home / KEY_FILE:
        os.chown(path, 12345, 12345)
    with processes_of(2, NO_KEY | {"HOME": home}) as ranks:
        ranks.run(join, None)
    assert sorted(path.name for path in home.iterdir()) == [KEY_FILE, f"{KEY_FILE}.0"]


def test_a_process_that_meets_no_other_leaves_the_home_folder_alone(tmp_path):
    with processes_of(1, NO_KEY | {"HOME": tmp_path}) as (rank,):
        assert rank.run(lambda: dist.run_local(lambda _: dist.get_world_size(), 2)) == [2, 2]
        rank.run(join, None)
    assert list(tmp_path.iterdir()) == []


def test_the_key_is_in_no_store_trace_or_status(tmp_path):
    key = "correct horse battery staple"
    with processes_of(2, {"DIST_C10D_KEY": key, "DIST_C10D_TRACE_DIR": tmp_path}) as ranks:
        ranks.run(join, "gloo", init_method=f"file://{tmp_path}/store")
        ranks.run(dist.new_group, name="tp")
        status = subprocess.check_output(["dist-c10d", "status", str(ranks[0].pid)], timeout=30)
        ranks.run(lambda: dist.dump_trace(f"{tmp_path}/trace{me.rank}"))
    written = [status, *(path.read_bytes() for path in tmp_path.iterdir())]
    assert len(written) >= 4 and all(written)
    assert not any(key.encode() in text for text in written)
