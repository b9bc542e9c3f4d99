"""Helpers that the Python tests share."""

import gc

# With Python's default of 700, pytest and the ranks spend much of their time going through the
# objects that torch's modules are made of.
gc.set_threshold(100_000)
