"""Runs the checks in order, and has all ranks agree on each one's outcome."""

import faulthandler
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from ..._base.errors import BackendUnavailableError, SymmemError
from . import collectives, memory, one_sided, targets
from .job import TorchrunJob
from .report import FAILED, NOT_RUN, PASSED, CheckResult, SelftestReport, describe_process
from .trial import Trial

CHECKS: dict[str, Callable[[Trial], None]] = {
    "start": memory.start,
    "freeing in differing orders": memory.freeing,
    "a pool's reuse": memory.pool,
    "collectives": collectives.equal_pieces,
    "reductions": collectives.reductions,
    "all_to_all_v": collectives.uneven_pieces,
    "copies and signals": one_sided.signals,
    "atomics": one_sided.atomics,
    "a graph's replays": collectives.graph,
    "a Triton kernel": one_sided.kernel,
    "finalize": memory.end,
}

# NVSHMEM's own calls have no deadline. After this many timeouts in one check, and time to import
# and compile, a rank prints its stacks and exits.
_TIMEOUTS_UNTIL_STUCK = 3
_SECONDS_TO_COMPILE = 60
_STDERR = 2


def prove(kind: str, largest: int, timeout: float, file: Path | None) -> bool:
    job = TorchrunJob(timeout)
    report = SelftestReport(list(CHECKS), file, prints=job.rank == 0)
    trial = _prepare(job, report, kind, largest)
    try:
        for outcome in report.outcomes:
            patience = _TIMEOUTS_UNTIL_STUCK * timeout + _SECONDS_TO_COMPILE
            faulthandler.dump_traceback_later(patience, exit=True, file=_STDERR)
            report.begin(outcome)
            can_go_on = _run(job, trial, outcome)
            report.end(outcome)
            if not can_go_on:
                break
        report.conclude()
        if can_go_on:
            dist.destroy_process_group()
        job.leave()
    finally:
        faulthandler.cancel_dump_traceback_later()
    return report.passed


def _prepare(job: TorchrunJob, report: SelftestReport, kind: str, largest: int) -> Trial:
    """Sets the checks up. If one rank cannot begin, all raise."""
    described = describe_process()
    try:
        local_rank = int(os.environ.get("LOCAL_RANK", job.neighbours.index(job.rank)))
        target: targets.Target = targets.Cpu() if kind == "cpu" else targets.Cuda(local_rank)
        described |= target.describe()
        report.save()
    except (SymmemError, OSError) as error:
        described["problem"] = str(error)
    report.ranks = job.gather(described)
    for rank, each in enumerate(report.ranks):
        if "problem" in each:
            report.save()
            raise SymmemError(f"the selftest cannot begin on rank {rank}: {each['problem']}")

    report.introduce(len(set(job.hosts)))
    job.make_world(across_hosts=target.spans_hosts)
    # NCCL refuses ranks that share a card.
    cards = {(host, each.get("bus")) for host, each in zip(job.hosts, report.ranks, strict=True)}
    with_nccl = len(cards) == job.size and all("NCCL" in each for each in report.ranks)
    trial = Trial(target, largest, job.timeout.total_seconds(), with_nccl=with_nccl)
    report.peer, report.timings = trial.peer, trial.timings
    return trial


def _run(job: TorchrunJob, trial: Trial, outcome: CheckResult) -> bool:
    """Fills in the outcome, and says whether the ranks are still in step."""
    check, started = CHECKS[outcome.name], time.monotonic()
    trial.problems.clear()
    ending = "returned"
    try:
        try:
            check(trial)
            trial.target.synchronize()
        finally:
            trial.target.check_faults()  # torch can say only that a launch failed.
    except BackendUnavailableError as error:
        ending = "unavailable"
        trial.problems.append(str(error))
    except Exception:  # Whatever is broken, the report must be made.
        ending = "raised"
        trial.problems.append(traceback.format_exc().rstrip())
    outcome.seconds = time.monotonic() - started
    try:
        answers = job.gather([ending, list(dict.fromkeys(trial.problems))])
    except dist.DistError as error:
        lost = [*trial.problems, f"not all ranks finished the check: {error}"]
        outcome.status, outcome.problems = FAILED, {problem: [job.rank] for problem in lost}
        return False

    for rank, (_, problems) in enumerate(answers):
        for problem in problems:
            outcome.problems.setdefault(problem, []).append(rank)
    endings = {ending for ending, _ in answers}
    if endings == {"unavailable"}:
        outcome.status = NOT_RUN
        return check is not memory.start
    outcome.status = FAILED if outcome.problems else PASSED
    return endings == {"returned"}
