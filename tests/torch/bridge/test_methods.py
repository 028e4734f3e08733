"""The methods of torch's handle class that install() replaces."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import symmem
from symmem.testing import LeakError, assert_all_freed, run_ranks
from tests.support import kernel

from .support import compiled_bridge

pytestmark = pytest.mark.every_torch
COUNT = kernel.MIB


def test_views_own_their_memory_and_stay_inside_it():
    def body(rank):
        symmem.install()
        for view_of in (
            lambda handle: handle.get_buffer(1 - rank, (4,), torch.int32, storage_offset=8),
            lambda handle: handle.get_remote_tensor(1 - rank, (4,), torch.int32),
            lambda handle: handle.get_signal_pad(1 - rank, (4,), torch.int32, 100),
        ):
            tensor = symm_mem.empty(COUNT, dtype=torch.int32).zero_()
            handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
            view = view_of(handle).fill_(5)
            for outside in [(0, [1], torch.int32, -1), (2, [1]), (0, [2**62 + 1], torch.int32)]:
                with pytest.raises(symmem.InvalidArgumentError):
                    handle.get_signal_pad(*outside)
            with pytest.raises(symmem.InvalidArgumentError, match="storage_offset"):
                handle.get_buffer(0, [1], torch.int32, -1)
            del tensor, handle
            symmem.collect()
            later = symm_mem.empty(COUNT, dtype=torch.int32).fill_(7)
            dist.barrier()
            assert view.tolist() == [5] * 4
            del later
            with pytest.raises(LeakError, match="local view"):
                assert_all_freed()
            del view
            assert_all_freed()
            assert kernel.heap_pages() < kernel.MIB
            dist.barrier()

    with compiled_bridge():
        run_ranks(body, 2)


def test_threads_may_ask_for_persistent_allocations_at_once():
    def allocate(number):
        make = symm_mem._SymmetricMemory.empty_strided_p2p
        return make([4], [1], torch.int32, torch.device("cpu"), alloc_id=number).data_ptr()

    def body(rank):
        symmem.install()
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(2) as threads:
            assert len(set(threads.map(allocate, range(2000)))) == 2000

    with compiled_bridge():
        run_ranks(body, 1, backend=None)
