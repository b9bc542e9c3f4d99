"""What /proc says about a process that the test started."""

import contextlib
import os
import socket
import struct
from pathlib import Path

TCP_LISTEN = "0A"
UNIX_ACCEPTS_CONNECTIONS = 0x10000


def _stat_fields(path):
    """The fields that follow the command's name, which may hold spaces."""
    return Path(path).read_text().rpartition(")")[2].split()


def is_stopped(pid):
    return all(_stat_fields(path)[0] == "T" for path in Path(f"/proc/{pid}/task").glob("*/stat"))


def cpu_seconds(pid):
    user, system = _stat_fields(f"/proc/{pid}/stat")[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def thread_count(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


def scheduling_policies(pid):
    """The policy of each thread, by its id."""
    found = {}
    for thread in map(int, os.listdir(f"/proc/{pid}/task")):
        with contextlib.suppress(ProcessLookupError):
            found[thread] = os.sched_getscheduler(thread)
    return found


def descriptors(pid):
    """What each open descriptor refers to, such as "socket:[812]"."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def shared_mappings(pid):
    """The (file, size) of every mapping that another process could write to."""
    mappings = []
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split()
        # The TCP store's event loop maps rings that it shares only with the kernel.
        if permissions == "rw-s" and name != ["anon_inode:[io_uring]"]:
            start, end = (int(address, 16) for address in span.split("-"))
            mappings.append((" ".join(name), end - start))
    return mappings


def _rows(pid, table):
    path = Path(f"/proc/{pid}/net/{table}")
    return [line.split() for line in path.read_text().splitlines()[1:]] if path.exists() else []


def listeners(pid):
    """The (family, type, address) of the sockets on which this very process listens."""
    own = set(descriptors(pid))
    found = set()
    for family, table in (socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6"):
        for row in _rows(pid, table):
            if row[3] == TCP_LISTEN and f"socket:[{row[9]}]" in own:
                host, port = row[1].split(":")
                words = (int(host[i : i + 8], 16) for i in range(0, len(host), 8))
                host = socket.inet_ntop(family, b"".join(struct.pack("=I", w) for w in words))
                found.add((family, socket.SOCK_STREAM, (host, int(port, 16))))
    for row in _rows(pid, "unix"):
        if int(row[3], 16) & UNIX_ACCEPTS_CONNECTIONS and f"socket:[{row[6]}]" in own:
            found.add((socket.AF_UNIX, int(row[4], 16), row[7].replace("@", "\0")))
    return found
