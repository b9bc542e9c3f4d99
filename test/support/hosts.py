"""The benchmark's hosts made of namespaces."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "tools/bench"))

from virtual_hosts import INTERFACE, Cluster, address_of

import dist_c10d as dist

VARIABLES = {
    "MASTER_ADDR": address_of(0),
    "GLOO_SOCKET_IFNAME": INTERFACE,
    "LOCAL_RANK": None,
    "LOCAL_WORLD_SIZE": None,
}


def cluster_of(count):
    try:
        return Cluster(count)
    except OSError as error:
        pytest.skip(f"namespaces cannot be made here: {error}")


def placement_for(backend, size, chosen=None):
    """The host of each rank: as chosen, or in pairs if the backend is made for several hosts."""
    if "ucx" in str(backend) and not dist.is_backend_available("ucx"):
        pytest.skip("needs UCX")
    return chosen or ([rank // 2 for rank in range(size)] if "+" in str(backend) else None)
