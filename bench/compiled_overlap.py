"""How much of its sending an elastic loop hides behind the backward pass, under torch.compile too.

One worker trains a stack of blocks, and has a 1 Gbit/s link to its server. It needs root.
"""

import itertools
import json
import statistics
import sys
import time
from typing import Any

import torch
from report import print_table
from testbed import Hosts, ask, testbed
from torch import Tensor, nn

HOSTS = Hosts(workers=1, servers=1)
WIDTH, BLOCKS, BATCH = 512, 12, 2048
WARM_UP, STEPS = 4, 20
WAYS = ("not compiled", "compiled whole", "each block compiled")


def measure(way: str) -> list[float]:
    """The medians of a step, and of the wait from its last gradient to the loop's body, in ms."""
    from gradwire.torch import Elastic  # which only the worker's environment finds

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS)]
    model = nn.Sequential(*blocks)
    for compiled in {"compiled whole": [model], "each block compiled": blocks}.get(way, []):
        compiled.forward = torch.compile(compiled.forward)  # type: ignore[method-assign]
    optimizer = torch.optim.SGD(model.parameters())
    x, moments, ends, waits = torch.randn(BATCH, WIDTH, requires_grad=True), [], [], []
    first: Any = next(model.parameters())
    first.register_hook(lambda _: moments.append(time.perf_counter()))

    def loss_of(step: int, slot: int) -> Tensor:
        return nn.functional.mse_loss(model(x), x.detach())

    job = Elastic(way.replace(" ", "-"), model, optimizer, steps=WARM_UP + STEPS, slots=1)
    for _ in job.run(loss_of):
        ends.append(time.perf_counter())
        waits.append(ends[-1] - moments[-1])
        optimizer.step()
    steps = [end - start for start, end in itertools.pairwise(ends)]
    return [1e3 * statistics.median(each[WARM_UP:]) for each in (steps, waits)]


def main() -> None:
    if sys.argv[1:] == ["worker"]:
        torch.set_num_threads(1)
        for way in sys.stdin:
            print(json.dumps(measure(way.strip())), flush=True)
        return
    wire = HOSTS.wire_ms(4 * BLOCKS * (WIDTH + 1) * WIDTH)
    with (
        testbed(HOSTS) as bed,
        bed.cluster() as cluster,
        bed.torch_ranks(__file__, "worker", env={"GRADWIRE_COORDINATOR": cluster.address}) as ranks,
    ):
        found = {way: [*json.loads(ask(ranks, way)[0]), wire] for way in WAYS}
    rows = [[way, *(f"{ms:.0f} ms" for ms in times)] for way, times in found.items()]
    print_table(["model", "step", "wait after the last gradient", "on the wire"], rows)


if __name__ == "__main__":
    main()
