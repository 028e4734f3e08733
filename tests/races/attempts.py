"""Waits for a flag that is 1 from the start, and that the reader happens to see cleared and set.

Only a rank that interprets imports this.
"""

import triton
import triton.language as tl

from tests.kernels.ptx.common import asm, thread
from tests.races.waits import peek

#: The flags' places. `STALE` and `ALSO_STALE` are cleared and set in turn, and `CLEARED` says so.
STALE, ALSO_STALE, CLEARED, GO = (tl.constexpr(each) for each in range(4))
HAS_ATOMIC_POLL = tl.constexpr(hasattr(tl, "atomic_poll"))
MASKED = tl.constexpr("L: ld.acquire.gpu.b64 $0, [$1]; and.b64 $0, $0, 1; setp.ne.b64 p, $0, $2;")


@triton.jit
def a_stale_flag(t, flags, wait: tl.constexpr, form: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.atomic_xchg(flags + tl.arange(0, 2), 0)
        tl.atomic_xchg(flags + CLEARED, 1)
        while tl.atomic_add(flags + GO, 0, sem="relaxed") == 0:
            pass
        tl.store(t, 1)
        tl.atomic_xchg(flags + STALE, 1)
        tl.atomic_xchg(flags + ALSO_STALE, 1)
    elif tl.program_id(0) == 1:
        wait(t, flags, form)
        tl.load(t)
    else:
        tl.atomic_xchg(flags + GO, 1, sem="relaxed")


@triton.jit
def back_off(nanoseconds):
    text: tl.constexpr = "nanosleep.u32 $1; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(text, "=r,r", [nanoseconds], tl.int32, False, 1)


@triton.jit
def fence():
    asm("membar.sys; mov.u32 $0, 0;", "=r", ())


@triton.jit
def clock():
    return asm("mov.u64 $0, %globaltimer;", "=l", (), tl.int64)


@triton.jit
def is_odd(number):
    return number % 2 == 1


@triton.jit
def spin_in_ptx(flag, wanted, rest: tl.constexpr = "@p bra L;"):
    text: tl.constexpr = "{.reg .pred p, q; .reg .u32 n; mov.u32 n, 0;" + MASKED + rest + "E:}"
    asm(text, "=l,l,l", (flag, wanted.to(tl.int64)), tl.int64)


@triton.jit
def too_trusting(t, flags, form: tl.constexpr):
    """Each of these would have gone on at once, had it come before the flag was cleared."""
    tries = 0
    if form == "backs off":
        while peek(flags) != 1:
            tries += 1
            tl.device_assert(tries < 100_000)
            back_off(tries)
    elif form == "gives up":
        while (peek(flags) != 1) & (tries < 100_000):
            tries += 1
    elif form == "variable":
        seen = peek(flags)
        while seen != 1:
            flag = flags + 0
            seen, tries = peek(flag), tries + 1
            seen = seen.to(tl.int64)
            back_off(tries)
    elif form == "in a branch":
        done = False
        while not done:
            if peek(flags) == 1:
                done = True
            elif tries < 8:
                tries += 1
    elif form == "in an else":
        done = False
        while not done:
            seen = peek(flags)
            if seen != 1:
                back_off(1)
            else:
                done = True
    elif form == "bounded":
        done = False
        while tl.condition(not done and tries < 100_000):
            if peek(flags) == 1:
                done = True
            tries += 1
    elif form == "times out":
        waiting = 1
        while (waiting != 0) & (tries >= 0):
            if peek(flags) == 1:  # noqa: SIM114
                waiting = 0
            elif tries > 100_000:
                waiting = 0
            tries += 1
    elif form == "both arms":
        waiting = True
        while waiting:
            if peek(flags) != 1:  # noqa: SIM108
                waiting = True
            else:
                waiting = False
    elif form == "conditional":
        done = 0
        while done == 0:
            done = 1 if peek(flags) == 1 else 0
    elif form == "sleeps":
        seen = 0
        while seen != 1:
            seen = peek(flags)
            if seen != 1:
                back_off(1)
    elif form == "address from a table":
        seen = 0
        while seen != 1:
            seen = peek(flags + tl.load(t + 1))
    elif form == "may abort":
        while peek(flags) != 1:
            if tl.load(t + 1, volatile=True) != 0:
                tl.device_assert(False)
    elif form == "volatile":
        seen = tl.load(flags, volatile=True)
        while seen != 1:
            seen = tl.load(flags, volatile=True)
        fence()
    elif form == "masked":
        while peek(flags) & 1 == 0:
            pass
    elif form == "masked, with a first try":
        seen = peek(flags) >> 0
        delay = 1 + tl.sum(tl.zeros((2,), tl.int32))
        while seen.to(tl.int8) * 2 != 2 and tries != 100_000:
            back_off(delay)
            tries, delay = tries + 1, tl.minimum(2 * delay + tries, 1000)
            seen = peek(flags) >> 0
    elif form == "masked, and sleeps now and then":
        while peek(flags) & 1 == 0:
            tries += 1
            if tries == 2:
                back_off(tries)
                tries = 0
    elif form == "has a deadline":
        start, now = clock(), clock()
        while (peek(flags) != 1) & (now - start < 10**11):
            now = clock()
    elif form == "tries before a branch":
        seen = peek(flags)
        if tries == 0:
            while seen != 1:
                seen = peek(flags)
    elif form == "a helper tests it":
        start = clock()
        seen = peek(flags)
        while (not is_odd(seen)) & (clock() - start < 10**11):
            seen = peek(flags)
    elif form == "passed on":
        while not is_odd(peek(flags)):
            pass
    elif form == "used twice":
        seen = 0
        while seen < 1 or seen > 1:
            seen = peek(flags)
    elif form == "reloads":
        done = False
        while not done:
            flag = flags + tl.load(t + 1)
            seen = peek(flag)
            done = seen == tl.load(t + 1) + 1
    elif form == "asserts":
        while peek(flags) != 1:
            tl.device_assert(tl.load(t + 1, volatile=True) == 0)
    elif form == "recounts":
        count = 0
        while count < 2:
            count = 0
            for at in range(2):
                if peek(flags + at) == 1:
                    count += 1
    elif form == "two at once":
        while peek(flags + STALE) + peek(flags + ALSO_STALE) < 2:
            pass
    elif form == "sums a block":
        while tl.sum(peek(flags + tl.arange(0, 2))) < 2:
            pass
    elif form == "fences each time":
        seen = 0
        while seen != 1:
            seen = tl.load(flags, volatile=True) & 1
            fence()
    elif form == "counts only failures":
        done = False
        while not done and tries < 100_000:
            if is_odd(peek(flags)):
                done = True
            else:
                tries += 1
        tl.device_assert(tries < 100_000)
    elif form == "a flag for each thread":
        if thread() < 2:
            done = False
            while not done:
                if asm("ld.acquire.gpu.b64 $0, [$1];", "=l,l", (flags + thread(),), tl.int64) & 1:
                    done = True
    elif form == "ptx that gives up":
        spin_in_ptx(
            flags, tries + 1, "add.u32 n, n, 1; setp.eq.u32 q, n, 99999; @q bra E; @p bra L;"
        )
    elif form == "ptx":
        spin_in_ptx(flags, tries + 1)
    else:
        tl.static_assert(form == "ptx that sleeps")
        spin_in_ptx(flags, tries + 1, "@!p bra E; nanosleep.u32 8; bra L;")


@triton.jit
def careful(t, flags, form: tl.constexpr):
    """Each of these makes sure that the flag has been cleared, so its early reads count."""
    zero = 0
    if form == "two loops":
        for wanted in range(2):
            seen = peek(flags) & 1
            while seen != wanted:
                seen = peek(flags) & 1
    elif form == "remembers":
        was_clear, done = False, False
        while not done:
            seen = peek(flags)
            done = was_clear & (seen == 1)
            was_clear |= seen == 0
    elif form == "phases":
        phase = 0
        while phase < 2:
            if phase < 1:
                if peek(flags) == 0:
                    phase += 1
            elif peek(flags) == 1:
                phase += 1
    elif form == "counts what it saw":
        seen, clear = 0, 0
        while seen != 1:
            seen = peek(flags) & 1
            if seen == 0:
                clear += 1
        tl.device_assert(clear > 0)
    elif form == "waits for a change":
        seen = peek(flags)
        first = seen
        while seen == first:
            seen = peek(flags)
        tl.device_assert(first == 0)
    elif form == "remembers in memory":
        while tl.load(t + 1) < 2:
            phase = tl.load(t + 1)
            tl.store(t + 1, phase + (peek(flags) == phase))
    elif form == "another flag first":
        while peek(flags + CLEARED) + peek(flags) < 2:
            pass
    elif form == "another flag and a fence first":
        count = 0
        while count < 2:
            count = tl.load(flags + CLEARED, volatile=True)
            fence()
            count += peek(flags)
    elif form == "an outer loop saw it":
        done = False
        while not done:
            if peek(flags) == 0:
                while peek(flags) & 1 == 0:
                    pass
                done = True
    elif form == "one thread saw it":
        if thread() < 2:
            flag = flags + CLEARED + thread()
            while asm("ld.acquire.gpu.b64 $0, [$1];", "=l,l", (flag,), tl.int64) & 1 == 0:
                pass
        spin_in_ptx(flags, zero + 1)
    elif form == "walks over flags":
        at = CLEARED
        while at <= GO:
            tl.device_assert(peek(flags + at) >= 3 - at)
            at += 1
        spin_in_ptx(flags, zero + 1)
    elif form == "looks while it waits for another":
        while peek(flags + GO) & 1 == 0:
            tl.device_assert(peek(flags + CLEARED) == 1)
        spin_in_ptx(flags, zero + 1)
    elif form == "polls for each value":
        while zero < 2:
            if HAS_ATOMIC_POLL:
                tl.atomic_poll(flags, zero)
            else:
                spin_in_ptx(flags, zero)
            zero += 1
    elif form == "checks its first try":
        seen = peek(flags + CLEARED)
        while (seen != 1) | (tl.load(flags + CLEARED, volatile=True) != seen):
            seen = peek(flags + CLEARED)
        spin_in_ptx(flags, zero + 1)
    elif form == "reads a word twice":
        done = False
        while not done:
            first, go = peek(flags + CLEARED), peek(flags + GO)
            done = first + go + tl.load(flags + CLEARED, volatile=True) == 3
        spin_in_ptx(flags, zero + 1)
    elif form == "keeps its first try":
        seen, done = peek(flags + CLEARED), False
        while not done:
            done = tl.load(flags + CLEARED, volatile=True) + seen == 2
            if not done:
                seen = peek(flags + CLEARED)
        spin_in_ptx(flags, zero + 1)
    elif form == "keeps a copy of its first try":
        seen = peek(flags + CLEARED)
        is_clear, done = seen & 1, False
        while not done:
            seen = tl.load(flags + CLEARED, volatile=True)
            done = seen + is_clear == 2
            if not done:
                is_clear = peek(flags + CLEARED) & 1
        spin_in_ptx(flags, zero + 1)
    elif form == "two snippets":
        spin_in_ptx(flags, zero)
        spin_in_ptx(flags, zero + 1)
    else:
        tl.static_assert(form == "ptx that remembers")
        spin_in_ptx(flags, zero, "@!p add.s64 $2, $2, 1; setp.lt.s64 q, $2, 2; @q bra L;")
