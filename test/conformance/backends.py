"""The backends that the suite runs on, one a line."""

from .member import Backend

BACKENDS = [
    Backend("gloo"),
    Backend("shm"),
]
