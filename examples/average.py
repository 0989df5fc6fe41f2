"""average.py RANK: one of two workers that average a small array for three steps."""

import sys

import numpy

import gradwire

rank = int(sys.argv[1])
with gradwire.Exchange("example", {"weight": (2, 2)}, rank=rank, world=2) as exchange:
    for step in (1, 2, 3):
        gradient = numpy.full((2, 2), 10 * step + rank, numpy.float32)
        exchange.average({"weight": gradient})
        print(f"rank {rank}: the mean is {gradient[0, 0]:g}")
