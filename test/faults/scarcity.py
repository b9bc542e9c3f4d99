"""Makes the calling process really run out of something, for the length of a `with`."""

import contextlib
import ctypes
import os
import resource
import time
from pathlib import Path

GIB = 1 << 30
# More than the allocator can find in what it has already mapped.
TOO_MANY_BYTES = 80 << 20


@contextlib.contextmanager
def _limited(kind, soft):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def _address_space_beyond_now(spare):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return _limited(resource.RLIMIT_AS, pages * resource.getpagesize() + spare)


def _set_thread_stacks(size):
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
    assert libc.pthread_setattr_default_np(attributes) == 0


def let_idle_threads_end():
    time.sleep(0.6)


@contextlib.contextmanager
def threads(spare=0):
    """A limit on tasks does not bind root, so this leaves room for only so many huge stacks."""
    _set_thread_stacks(4 * GIB)
    try:
        with _address_space_beyond_now((4 * spare + 2) * GIB):
            yield
    finally:
        _set_thread_stacks(8 << 20)


def descriptors(spare=0):
    in_use = len(os.listdir("/proc/self/fd")) - 1
    return _limited(resource.RLIMIT_NOFILE, in_use + spare)


def memory():
    """Allocations of TOO_MANY_BYTES fail."""
    return _address_space_beyond_now(TOO_MANY_BYTES // 2)


def file_size(most):
    return _limited(resource.RLIMIT_FSIZE, most)
