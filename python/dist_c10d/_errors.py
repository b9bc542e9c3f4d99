"""The errors that Python code raises, in the form that the core's have."""

from torch.distributed import DistError


def invalid(reason: str) -> DistError:
    return DistError(f"[dist_c10d:InvalidArgument] {reason}")


def unavailable(reason: str) -> DistError:
    return DistError(f"[dist_c10d:Unavailable] {reason}")


def wrong_shard(reason: str) -> DistError:
    return DistError(f"[dist_c10d:WrongShard] {reason}")
