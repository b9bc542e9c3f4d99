"""The backends that the suite runs on, one a line."""

from .member import Backend

BACKENDS = [
    Backend("gloo"),
    Backend("shm"),
    Backend("shm+gloo"),
    Backend("shm+ucx"),
    Backend("ucx"),
]
