"""OpenSHMEM's side of the comparison, under oshrun. It cannot share a process with MPI's."""

import json
import statistics
import timeit

from shmem4py import shmem


def main() -> None:
    for work, statement in [
        ("empty and drop, 4 KiB", "shmem.free(shmem.empty(1024, dtype='f'))"),
        ("handle.barrier()", "shmem.barrier_all()"),
    ]:
        times = timeit.repeat(statement, globals={"shmem": shmem}, number=1000, repeat=15)
        if shmem.my_pe() == 0:
            line = {"work": work, "times": {"OpenSHMEM": statistics.median(times) * 1e3}}
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
