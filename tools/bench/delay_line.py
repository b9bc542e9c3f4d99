"""Joins two hosts by a slow link, on kernels that lack netem too, and measures its round trip."""

import select
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from virtual_hosts import Cluster, Namespaces, address_of

ETH_P_ALL = 3
SOL_PACKET = 263
# Keeps with each frame the note that its checksum and segmentation are still to be done.
PACKET_VNET_HDR = 15
PACKET_IGNORE_OUTGOING = 23


def socket_in(namespaces: Namespaces, *kind: int) -> socket.socket:
    with ThreadPoolExecutor(1, initializer=namespaces.enter) as inside:
        return inside.submit(socket.socket, *kind).result()


def tap(cluster: Cluster, port: str) -> socket.socket:
    frames = socket_in(cluster.switch, socket.AF_PACKET, socket.SOCK_RAW)
    for option in (PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING):
        frames.setsockopt(SOL_PACKET, option, 1)
    frames.bind((port, ETH_P_ALL))
    return frames


def forward(ends: list[socket.socket], seconds: float, stop: threading.Event) -> None:
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    while not stop.is_set():
        wait = max(held[0][0] - time.monotonic(), 0) if held else 0.1
        for end in select.select(ends, [], [], wait)[0]:
            held.append((time.monotonic() + seconds, ends[end is ends[0]], end.recv(1 << 17)))
        while held and held[0][0] <= time.monotonic():
            _, end, frame = held.popleft()
            end.send(frame)


@contextmanager
def two_hosts_apart(seconds: float) -> Iterator[Cluster]:
    """Each frame takes this long to cross."""
    stop = threading.Event()
    with (
        Cluster(2, bridged=False) as cluster,
        tap(cluster, "port0") as near,
        tap(cluster, "port1") as far,
        ThreadPoolExecutor(1) as pool,
    ):
        forwarding = pool.submit(forward, [near, far], seconds, stop)
        try:
            yield cluster
        finally:
            stop.set()
            forwarding.result()


def round_trip_us(cluster: Cluster) -> float:
    """The median, for a byte over plain TCP."""
    with socket_in(cluster.hosts[0]) as listener, socket_in(cluster.hosts[1]) as client:
        listener.bind((address_of(0), 0))
        listener.listen()
        client.settimeout(10)
        client.connect(listener.getsockname())
        with listener.accept()[0] as server:
            times = []
            for _ in range(101):
                start = time.perf_counter()
                client.send(b".")
                server.send(server.recv(1))
                client.recv(1)
                times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
