"""Kernels with only ``@triton.jit``, as most real ones are. This imports no part of symmem."""

import threading

import triton
import triton.language as tl

INTS = tl.constexpr(tl.pointer_type(tl.int32))


@triton.jit
def entry(array, index):
    return tl.load(tl.cast(array, tl.pointer_type(tl.uint64)) + index)


@triton.jit
def fill(way: tl.constexpr, given, peer, shift, block: tl.constexpr = 4):
    """Stores a block of ones, `shift` elements into what it reaches in that way."""
    at = shift + tl.arange(0, block).to(tl.int64)
    if way == "tensor":
        pointers = given + at
    elif way == "tuple":
        pointers = given[1] + at
    elif way == "address":
        pointers = tl.cast(given, INTS) + at
    elif way == "array":
        pointers = entry(given, peer).to(INTS) + at
    elif way == "array, adding before the cast":
        pointers = (entry(given, peer).to(tl.int64) + 4 * at).to(INTS)
    elif way == "array, as a block":
        starts = entry(given, peer + tl.zeros([2], tl.int32)) + 4 * shift
        pointers = (starts[:, None] + 4 * tl.arange(0, block)[None, :]).to(INTS)
    elif way == "array in an array":
        pointers = entry(entry(entry(given, 0), 0), peer).to(INTS) + at
    elif way == "integer of a pointer":
        pointers = (given.to(tl.int64) + 4 * at).to(INTS)
    elif way == "aligned by a mask":
        pointers = ((given.to(tl.int64) + 4 * at + 3) & -4).to(INTS)
    elif way == "aligned by division":
        pointers = ((given.to(tl.int64) + 4 * at + 3) // 4 * 4).to(INTS)
    elif way == "counted in elements":
        pointers = (((given.to(tl.uint64) >> 2) + at) << 2).to(INTS)
    elif way == "clamped and joined":
        addresses = tl.maximum(given.to(tl.int64) + 4 * at, 0)
        pointers = tl.join(addresses, addresses).split()[1].to(INTS)
    elif way == "low bits added":
        address = given.to(tl.int64) + 4 * at
        pointers = ((address & -256) + (address & 255)).to(INTS)
    elif way == "low bits joined":
        address = given.to(tl.int64) + 4 * at
        pointers = ((address & -256) | (address & 255) ^ 4 ^ 4).to(INTS)
    elif way == "from its halves":
        address = given.to(tl.int64)
        pointers = (((address >> 32 << 32) | (address & 0xFFFFFFFF)) + 4 * at).to(INTS)
    elif way == "split after the offset":
        address = given.to(tl.int64) + 4 * at
        pointers = ((address >> 32 << 32) | (address & 0xFFFFFFFF)).to(INTS)
    elif way == "offset in the low half":
        address = given.to(tl.uint64)
        low, high = address.to(tl.uint32) + 4 * at, (address >> 32).to(tl.uint32)
        pointers = ((high.to(tl.uint64) << 32) + low.to(tl.uint32).to(tl.uint64)).to(INTS)
    elif way == "split and joined in PTX":
        halves: tl.constexpr = "{.reg .b32 a, b; mov.b64 {a, b}, $1; mov.b64 $0, {a, b};}"
        address = given.to(tl.int64) + 4 * at
        pointers = tl.inline_asm_elementwise(halves, "=l,l", [address], tl.int64, True, 1).to(INTS)
    elif way == "multiplied from the left":
        pointers = (4 * (given.to(tl.int64) // 4 + at)).to(INTS)
    elif way == "translated":
        own, array = given
        offset = (own + at).to(tl.uint64) - entry(array, 1 - peer)
        pointers = (entry(array, peer) + offset).to(INTS)
    elif way == "distance":
        pointers = given[0] + given[1] + at
    tl.store(pointers, 1)  # line: fill


tuned = triton.autotune([triton.Config({"block": 4}), triton.Config({"block": 8})], key=[])(fill)
guessed = triton.heuristics({"block": lambda arguments: 4})(fill)


@triton.jit
def fill_descriptor(descriptor):
    descriptor.store([0], tl.full([8], 1, tl.int32))


@triton.jit
def overrun_then_reach(ordinary, address: tl.constexpr):
    tl.load(ordinary + tl.arange(0, 2))  # line: early
    tl.load(tl.cast(address, INTS))


@triton.jit
def wait_for_turns(array, peer):
    word = entry(array, peer).to(INTS) + tl.program_id(0)
    turn = 5 + tl.program_id(0)
    if tl.program_id(0) == 0:
        while tl.atomic_cas(word, turn, 0) != turn:  # line: cas
            pass
    else:
        while tl.load(word, volatile=True) < turn:  # line: volatile
            pass


@triton.jit
def relay(flags, array):
    """Each program waits for the next, so they can finish only in reverse."""
    while tl.atomic_add(flags + tl.program_id(0) + 1, 0) == 0:
        pass
    tl.atomic_xchg(flags + tl.program_id(0), 1)


@triton.jit
def store_a_pointer(table, pointer):
    tl.store(table.to(tl.pointer_type(INTS)), pointer + 1)


@triton.jit
def name_the_thread(threads: tl.constexpr):
    threads.append(threading.current_thread())
