"""The ways to write a wait, as more forms of `litmus`. Only a rank that interprets imports this.

The interpreter starts programs in order, so these would all come out right if they were run.
"""

import triton
import triton.language as tl
from triton.language import atomic_add as fetch_add

from tests.races.litmus import IN_ANY_ORDER, litmus

TOO_EARLY = (
    "the WAIT does not order them: before {load}, wait for a signal that is sent after {store} and "
    "a fence()"
)
SPIN = tl.constexpr(
    "{.reg .pred p; L: ld.acquire.gpu.u64 $0, [$1]; setp.ge.u64 p, $0, $2; @!p bra L;}"
)


@litmus(
    *([(2, form)] for form in range(3)),
    [(1, 0), TOO_EARLY.replace("WAIT", "atomic at {direct}")],
    [(1, 1), TOO_EARLY.replace("WAIT", "atomic at {first}")],
    [(1, 2), TOO_EARLY.replace("WAIT", "tl.load at {least}")],
    [(1, 3)],
    programs=3,
)
def a_counter_of_arrivals(t, flags, ones, rank, needed: tl.constexpr, form: tl.constexpr):
    """Both have arrived by the first poll. Only the last form can rely on that, since it looks."""
    me = tl.program_id(0)
    if me < 2:
        tl.store(t + me, 1)  # store
        tl.atomic_add(flags, 1, sem="release")
    else:
        if form == 0:
            while tl.atomic_add(flags, 0, sem="acquire") < needed:  # direct
                pass
        elif form == 1:
            seen = tl.atomic_add(flags, 0)  # first
            while needed > seen:
                seen = tl.atomic_add(flags, 0)
        elif form == 2:
            while tl.min(tl.load(flags + tl.arange(0, 1), volatile=True)) <= needed - 1:  # least
                pass
            tl.atomic_add(flags, 0, sem="acquire")
        else:
            count = tl.atomic_add(flags, 0)
            while count < needed:
                count = tl.atomic_add(flags, 0)
            tl.load(t + count - 1)
        if form < 3:
            tl.load(t + 1)  # load


@triton.jit
def peek(flag):
    seen = tl.atomic_add(flag, 0)
    return seen  # noqa: RET504


@triton.jit
def peek_in_ptx(flag):
    return tl.inline_asm_elementwise("ld.acquire.gpu.s64 $0, [$1];", "=l,l", [flag], tl.int64, 0, 1)


@triton.jit
def peek_further_down(flag):
    return peek(flag)


@triton.jit
def peek_in_a_branch(flag):
    if tl.program_id(0) >= 0:
        return peek(flag)
    return 0


@triton.jit
def has_reached(flag, needed):
    return peek(flag) >= needed


@triton.jit
def is_short_of(flag, needed):
    seen = tl.atomic_add(flag, 0)
    is_there = seen >= needed
    return not is_there


@triton.jit
def reads_before_a_branch(flag, needed):
    seen = peek(flag)
    if needed > 0:
        return seen >= needed
    return True


@triton.jit
def reads_in_each_branch(flag, needed):
    if needed > 9:
        seen = peek(flag + 1)
        return seen >= needed
    seen = peek(flag) if needed > 0 else peek(flag + 1)
    if needed > 5:
        seen = peek(flag + 1)
    return seen >= needed


@triton.jit
def returns_constants(flag, needed):
    if peek(flag) >= needed:  # noqa: SIM103
        return True
    return False


@triton.jit
def still_missing(flag, depth: tl.constexpr):
    if depth == 0:
        return peek(flag)
    return 2 - still_missing(flag, 0)


@triton.jit
def arrivals_in_any_form(t, flags, needed, form: tl.constexpr):
    """With 1 for `needed` it races, unless the form looks at the count or always waits for 2."""
    me = tl.program_id(0)
    if me < 2:
        tl.store(t + me, 1)
        tl.atomic_add(flags, 1, sem="release")
    else:
        if form == "helper":
            while peek_further_down(flags) < needed:
                pass
        elif form == "and":
            while tl.atomic_add(flags, 0) < needed and me > 0:
                pass
        elif form == "not":
            while (me < 0) | (not (peek(flags) >= needed)):
                pass
        elif form == "a helper compares":
            while not has_reached(flags, needed):
                pass
        elif form == "a helper negates":
            while is_short_of(flags, needed) != 0:
                pass
        elif form == "a variable compares":
            done = peek(flags) >= needed
            while not done:
                done = has_reached(flags, needed)
        elif form == "cast":
            while peek(flags).to(tl.uint64) < needed:
                pass
        elif form == "other casts":
            while tl.cast(peek(flags).cast(tl.uint64), dtype=tl.int64) < needed:
                pass
        elif form == "widened":
            while peek(flags.to(tl.pointer_type(tl.int32))).to(dtype=tl.uint64) < needed:
                pass
        elif form == "widened and signed again":
            while peek(flags.to(tl.pointer_type(tl.int32))).to(tl.uint64).to(tl.int64) < needed:
                pass
        elif form == "bound on the left":
            seen = peek(flags)
            while tl.cdiv(needed, 1) > seen:
                seen = peek(flags)
        elif form == "least of bounds":
            while peek(flags) < tl.minimum(min(needed, 5), 7):
                pass
        elif form == "tuple":
            count: tl.int64 = peek(flags)
            while count < needed:
                count, _ = peek(flags), 0
        elif form == "the bound changes in a tuple":
            bound = 1
            seen, bound = peek(flags), 2
            while seen < bound:
                seen = peek(flags)
        elif form == "extremes":
            while triton.language.max(peek(flags + tl.zeros((1, 1), tl.int32)).min(0)) < needed:
                pass
        elif form == "branch":
            while peek_in_a_branch(flags) < needed:
                pass
        elif form == "read before a branch":
            while not reads_before_a_branch(flags, needed):
                pass
        elif form == "read in each branch":
            while not reads_in_each_branch(flags, needed):
                pass
        elif form == "constants":
            while not returns_constants(flags, needed):
                pass
        elif form == "sets a variable":
            done = False
            while not done:
                seen = peek(flags)
                if seen < needed:
                    pass
                else:
                    done = True
        elif form == "an arm goes on":
            again = True
            while again:
                again = False
                if peek(flags) < needed:
                    again = True
        elif form == "where":
            tries = 0
            while tries < 1000:
                tries = tl.where(peek(flags) >= needed, 1000, tries)
        elif form == "counts programs":
            while peek(flags) < tl.num_programs(0) - 3 + needed:
                pass
        elif form == "recursion":
            while still_missing(flags, 1) > 0:
                pass
        elif form == "the bound changes":
            bound = 1
            seen = peek(flags)
            bound = 2
            while seen < bound:
                seen = peek(flags)
        elif form == "no bound yet":
            seen = peek(flags + 1)
            if form is None:
                tl.store(t, seen >= form * 2 + unknown)  # noqa: F821
            while peek(flags) < needed:
                pass
        elif form == "method":
            while flags.atomic_add(0) < needed:
                pass
        elif form == "imported":
            while fetch_add(flags, 0) < needed:
                pass
        elif form == "ptx":
            while peek_in_ptx(flags) < needed:
                pass
        elif form == "loop in ptx":
            tl.inline_asm_elementwise(SPIN, "=l,l,n", [flags, needed], tl.int64, False, 1)
        elif form == "looks":
            me = tl.inline_asm_elementwise(SPIN, "=l,l,n", [flags, needed], tl.int64, False, 1)
        tl.load(t + me - 1)


@litmus([()], programs=2)
def a_consumer_that_is_far_behind(t, flags, ones, rank):
    for tile in range(3):
        if tl.program_id(0) == 0:
            tl.store(t + tile, 1)
            tl.atomic_add(flags, 1)
        else:
            while tl.atomic_add(flags, 0) <= tile:
                pass
    if tl.program_id(0) == 1:
        tl.load(t + 2)


@triton.jit
def consume(tile):
    tl.load(tile)


@litmus(
    *([(form,)] for form in ("variable", "direct", "scan", "once", "helper")),
    *(
        [(form,)]
        for form in ("in a test", "decides", "beside the condition", "in an arm", "on the way")
    ),
    programs=2,
)
def a_loop_that_works_while_its_condition_holds(t, flags, ones, rank, form: tl.constexpr):
    if tl.program_id(0) == 0:
        for at in range(2):
            tl.store(t + at, 1)
            tl.atomic_xchg(flags + (at if form == "scan" else 0), at + 1)
    else:
        tail = 0
        if form == "variable":
            head = peek(flags)
            while tail < head:
                tl.load(t + tail)
                tail += 1
                head = peek(flags)
        elif form == "direct":
            while tail < peek(flags):
                tl.load(t + tail)
                tail = tail + 1
        elif form == "scan":
            while peek(flags + tail) != 0:
                tail += 1
            tl.load(t + tail - 1, mask=tail > 0)
        elif form == "once":
            is_due = peek(flags) > 0
            while is_due:
                tl.load(t)
                is_due = False
        elif form == "in a test":
            is_due, tries = peek(flags) > 0, 0
            while is_due:
                if tl.load(t) == 1:
                    tail += 1
                is_due, tries = (peek(flags) > 0) & (tries < 1), tries + 1
        elif form == "on the way":
            seen = 0
            while seen < 1:
                seen = peek(flags)
                if seen >= 2:
                    tl.load(t + 1)
        elif form == "in an arm":
            while tail == 0:
                if peek(flags) == 0:
                    tail = 1
                else:
                    tl.load(t)
                    tl.atomic_xchg(flags, 0)
        elif form == "decides":
            is_due = peek(flags) > 0
            while is_due:
                is_due = tl.load(t, volatile=False) != 1
        elif form == "beside the condition":
            is_due = peek(flags) > 0
            while is_due:
                _, is_due, tail = consume(t), (peek(flags) > 0) & (tail < 1), tail + 1
        else:
            is_due = peek(flags) > 0
            while is_due:
                consume(t)
                is_due = False


@litmus(*([(form,)] for form in range(4)), programs=2)
def a_comparison_of_signed_with_unsigned(t, flags, ones, rank, form: tl.constexpr):
    signed, unsigned = flags.to(tl.pointer_type(tl.int32)), flags.to(tl.pointer_type(tl.uint32))
    minus_one = tl.full((), -1, tl.int32)
    all_ones = minus_one.to(tl.uint32)
    if tl.program_id(0) == 0:
        tl.store(t, 1)
        tl.atomic_xchg(signed, -1)
    else:
        if form == 0:
            is_set = peek(unsigned) == minus_one
        elif form == 1:
            is_set = peek(signed) == all_ones
        elif form == 2:
            is_set = peek(signed).to(tl.uint64) > 100
        else:
            is_set = peek(signed).to(tl.uint64) > all_ones
        if is_set:
            tl.load(t)


@litmus(
    *([(way,), IN_ANY_ORDER] for way in ("method", "imported", "variable", "helper", "comparison")),
    programs=2,
)
def a_result_that_is_dropped(t, flags, ones, rank, way: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(t, 1)
        tl.atomic_add(flags, 1)
    else:
        if way == "method":
            flags.atomic_add(1)
        elif way == "imported":
            fetch_add(flags, 1)
        elif way == "variable":
            _ = tl.atomic_add(flags, 1)
        elif way == "helper":
            peek_further_down(flags)
        else:
            has_reached(flags, 1)
        tl.load(t)
