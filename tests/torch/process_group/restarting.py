"""For torchrun: one rank dies in the first attempt, while the others wait for it in a set-up."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import symmem  # noqa: F401

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def maybe_die(step):
    if (attempt, str(rank), step) == (0, *sys.argv[1:]):
        time.sleep(1)
        os._exit(1)


maybe_die("init_process_group")
dist.init_process_group("symmem", timeout=timedelta(seconds=30))
maybe_die("new_group")
dist.all_reduce(count := torch.ones(1), group=dist.new_group())
os.write(1, f"attempt {attempt} counted {count.item():g}\n".encode())
dist.destroy_process_group()
