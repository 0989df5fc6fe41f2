"""One rank of a Gloo broadcast from rank 0, which prints the seconds until all have the bytes.

Starting the processes and checking the bytes are not timed, and nothing is hashed or stored.
"""

import os
import sys
import time

import torch
import torch.distributed as dist


def main() -> None:
    rank, world, size = map(int, sys.argv[1:4])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{sys.argv[4]}", rank=rank, world_size=world)
    payload = torch.full([size], 7 if rank == 0 else 0, dtype=torch.uint8)
    dist.barrier()
    began = time.perf_counter()
    dist.broadcast(payload, 0)
    dist.barrier()
    print(time.perf_counter() - began)
    if payload.min() != 7 or payload.max() != 7:
        raise RuntimeError("Gloo's broadcast is wrong")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
