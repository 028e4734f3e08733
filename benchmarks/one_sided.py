"""Times signals, atomics and all_to_all_v on 2 ranks, beside MPI's shared windows and OpenSHMEM.

A ratio is symmem's time over that of the fastest peer, measured in the same processes. A signal and
a put_with_signal are timed there and back. An atomic's peer is also allowed one torch.empty, for
the tensor that symmem returns.
"""

import sys
import tempfile

from compare import HERE, available, launch, microseconds
from latency import launchers

#: Any other call's is 1.
TARGETS = {"all_to_all_v": 0.8}


def measure(name: str, launcher: list[str]) -> dict[tuple[str, str], tuple[float, float, str]]:
    """For each call and size: the peer's time, symmem's, and the peer's name."""
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, str(HERE / "one_sided_worker.py"), f"{folder}/store", name]
        # OpenSHMEM may crash at exit, after its figures.
        rows = list(launch([launcher + worker], may_crash=name == "OpenSHMEM"))
    if not rows:
        print(f"Skipping {name}: it gave no figures.")
    figures = {}
    for row in rows:
        times = row["times"]
        # Each all_to_all_v follows a write of its input, so that the peer's cache does not have it.
        ours, theirs = (times[who] - times.get(f"{who}'s write", 0) for who in ("symmem", "peer"))
        figures[row["call"], row["size"]] = (theirs + times.get("result", 0), ours, name)
    return figures


def main() -> None:
    found = launchers(HERE.parent.absolute() / "build/impi")
    if available("OpenSHMEM", "oshrun", "shmem4py"):
        found["OpenSHMEM"] = ["oshrun", "-n", "2", "--bind-to", "none"]
    runs = [measure(name, launcher) for name, launcher in found.items()]
    print("| Call | symmem | Fastest peer | Ratio | Target |\n|---|--:|--:|--:|--:|")
    for key in dict.fromkeys(key for run in runs for key in run):
        theirs, ours, name = min(run[key] for run in runs if key in run)
        target = TARGETS.get(key[0], 1)
        ratio = f"{ours / theirs:.2f}" if ours <= target * theirs else f"**{ours / theirs:.2f}**"
        cells = [
            ", ".join(filter(None, key)),
            microseconds(ours),
            f"{microseconds(theirs)} ({name})",
        ]
        print(f"| {' | '.join(cells)} | {ratio} | {target} |")
    for name, run in zip(found, runs, strict=True):
        print(f"\n{name}: " + ", ".join(f"{ours / theirs:.2f}" for theirs, ours, _ in run.values()))


if __name__ == "__main__":
    main()
