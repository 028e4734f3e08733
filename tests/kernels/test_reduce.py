"""The GPU's form of ``reduce``, over a double of NVSHMEM's device library."""

import itertools

import torch

import symmem

from .support import interpret

RANKS, LONGEST = 3, 20_001


def library_of(dtype, *, has_nvswitch):
    from .reduce_double import DeviceLibrary

    library = DeviceLibrary(symmem.zeros(2 * LONGEST + 8, dtype=dtype), has_nvswitch=has_nvswitch)
    library.stand_in()
    library.handle.barrier()
    return library


def test_it_waits_for_every_ranks_source():
    def body(rank):
        from .reduce_double import sum_up

        library = library_of(torch.float32, has_nvswitch=True)
        dest, source, handle = library.heap[:4], library.heap[4:8], library.handle

        def let_the_late_rank_go():
            library.before_waiting = lambda: None
            handle.put_signal(1, 1)

        if rank == 0:
            library.before_waiting = let_the_late_rank_go
        elif rank == 1:
            handle.wait_signal(0, 1)
        sum_up[(1,)](dest, source.fill_(1), 4)
        return dest.tolist()

    assert interpret(body, 2) == [[2] * 4] * 2


def test_it_sums_every_element_at_any_offset_and_in_place():
    def body(rank):
        from .reduce_double import sum_up

        torch.manual_seed(0)
        wrong, far = [], LONGEST + 3
        places = [(0, far), (1, far), (0, far + 1), (1, far + 1), (0, 0), (1, 1)]
        counts = [0, 1, 2, 6, 7, RANKS * 684, RANKS * 685, 2050, LONGEST]
        for dtype, has_nvswitch in itertools.product(
            (torch.bfloat16, torch.float32), (True, False)
        ):
            library = library_of(dtype, has_nvswitch=has_nvswitch)
            heap = library.heap
            heaps = torch.randint(1, 9, (RANKS, len(heap))).to(dtype)
            for (dest, source), count in itertools.product(places, counts):
                heap.copy_(heaps[rank])
                library.handle.barrier()
                sum_up[(1,)](heap[dest:], heap[source:], count)
                library.handle.barrier()
                expected = heaps[rank].clone()
                expected[dest : dest + count] = heaps[:, source : source + count].sum(0)
                if not torch.equal(heap, expected):
                    wrong.append((dtype, has_nvswitch, dest, source, count))
        return wrong

    assert interpret(body, RANKS) == [[]] * RANKS


def test_each_ranks_share_may_be_odd_and_what_suits_nvswitch_stays_one_call():
    def body(rank):
        from .reduce_double import sum_up

        library = library_of(torch.float16, has_nvswitch=True)
        dest, source = library.heap[:4096], library.heap[4096:].fill_(1)
        library.handle.barrier()
        sum_up[(1,)](dest, source, 2 * 1025)
        assert dest[: 2 * 1025].eq(2).all()
        library.handle.barrier()
        library.algorithms.clear()
        for count in (64, 4096):
            sum_up[(1,)](dest, source, count)
        assert library.algorithms == ["one_shot", "two_shot"]

    interpret(body, 2)
