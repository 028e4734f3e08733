"""Runs many small programs in one launch, each with its race and without.

A case is a function of a `World` and of `racy`. The lines of its race end in `# race`.
"""

import inspect
import os
import re

import torch
import torch.distributed as dist

import symmem
from symmem.testing import RaceError, assert_no_races, run_ranks

ACCESS = re.compile(r"^    ((?:atomic )?(?:read|write)) by rank (\d+) at (\S+) \((.*)\)$", re.M)


class World:
    """Each rank's `t` is an 8 by 8 matrix, and its `flags` are 8 words."""

    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.next = (self.rank + 1) % self.size
        self.t = symmem.zeros(8, 8)
        self.flags = symmem.zeros(8, dtype=torch.int64)
        self.h, self.flags_h = symmem.rendezvous(self.t), symmem.rendezvous(self.flags)

    def on(self, rank):
        return self.h.get_buffer(rank, self.t.shape, self.t.dtype)

    def unseen_flag(self):
        """Reads the first flag as the check itself does, which is no access and orders nothing."""
        from symmem._races.recording.atomics import bits_at

        return bits_at(self.flags.data_ptr(), 8)


def unless(racy):
    if not racy:
        dist.barrier()


def report_of(body, *arguments):
    """The text of the `RaceError`, or None."""
    try:
        with assert_no_races():
            body(*arguments)
    except RaceError as error:
        return str(error)
    return None


def reports(programs, world=2, *, interpret=False, **options):
    """Runs each function of a `World`, and returns its report, which all ranks must share."""

    def main(rank):
        if interpret:
            os.environ["TRITON_INTERPRET"] = "1"
        chosen = programs() if callable(programs) else programs
        found = {}
        for name, program in chosen.items():
            try:
                found[name] = report_of(program, World())
            except Exception as error:
                raise AssertionError(f"{name} failed") from error
        return found

    first, *others = run_ranks(main, world, **{"timeout": 90, **options})
    assert all(each == first for each in others)
    return first


def both_ways(cases):
    return {
        (case.__name__, racy): lambda w, case=case, racy=racy: case(w, racy)
        for case in cases
        for racy in (True, False)
    }


def marked_lines(function):
    lines, first = inspect.getsourcelines(function)
    file = inspect.getsourcefile(inspect.unwrap(function))
    return {f"{file}:{n}" for n, line in enumerate(lines, first) if line.endswith("# race\n")}


def lines_in(report):
    return {site for _, _, site, _ in ACCESS.findall(report or "")}


def check(cases, world=2, **options):
    found = reports(both_ways(cases), world, **options)
    for case in cases:
        racy, clean = (found[case.__name__, each] for each in (True, False))
        assert clean is None, f"{case.__name__} is clean, but:\n{clean}"
        assert racy is not None, f"the race in {case.__name__} was missed"
        assert lines_in(racy) == marked_lines(case), f"{case.__name__}:\n{racy}"
    return {name: report for (name, racy), report in found.items() if racy}


def collector():
    """A list, and the decorator that adds to it."""
    cases = []
    return cases, lambda case: cases.append(case) or case
