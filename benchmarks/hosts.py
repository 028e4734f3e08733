"""Measures the "symmem" backend beside plain Gloo, across hosts.

The hosts are network namespaces, so it needs root. Run `python -m benchmarks.hosts [PART...]`:

- `times`: on two hosts of two ranks, with no delay between them;
- `links`: hops, bytes and connections on eight hosts of one rank, with a delay on the links.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable

import torch.distributed as dist

from tests.support import hosts, traffic, wide_area

#: The bytes of each size, how many calls make a sample, and the target for time over Gloo's.
SIZES = {"16 B": (16, 50, 1.5), "64 KiB": (64 << 10, 25, 1.5), "16 MiB": (16 << 20, 2, 1.1)}
#: The same on eight hosts, where each rank's piece must still have an element.
LINK_SIZES = {"32 B": 32, "64 KiB": 64 << 10, "16 MiB": 16 << 20}
LINK_TARGET = 1.1


def marked(text: str, missed: bool) -> str:
    return f"**{text}**" if missed else text


def print_table(columns: list[str], rows: dict[str, list[str]]) -> None:
    print(f"\n| Call | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for call, cells in rows.items():
        print(f"| {call} | {' | '.join(cells)} |")


def time_ratio(step: traffic.Step, repeats: int, samples: int, gloo: dist.ProcessGroup) -> float:
    def sample(group: dist.ProcessGroup | None) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            step(group)
        dist.barrier()
        return time.perf_counter() - start

    ours, theirs = zip(*((sample(None), sample(gloo)) for _ in range(samples)), strict=True)
    return statistics.median(ours) / statistics.median(theirs)


def measure_times(
    options: argparse.Namespace, rank: int, join: Callable[[], None]
) -> dict[str, list[str]]:
    join()
    gloo = dist.new_group(backend="gloo")
    rows: dict[str, list[str]] = {call: [] for call in options.calls}
    for call, row in rows.items():
        for nbytes, repeats, target in SIZES.values():
            ratio = time_ratio(traffic.step(call, nbytes), repeats, options.samples, gloo)
            row.append(marked(f"{ratio:.2f}", ratio > target))
    return rows


def times(options: argparse.Namespace) -> None:
    with hosts.two_namespaces() as names:
        body = functools.partial(measure_times, options)
        rows = hosts.run_on_hosts(names, body, "aabb", timeout=900)[0]
    print("\nTime over Gloo's, on 2 x 2 ranks. A figure in bold misses its target.")
    print_table(list(SIZES), rows | {"Target": [str(each[2]) for each in SIZES.values()]})


def count_hops(call: Callable[[], object], wire: wide_area.Wire, delay: float) -> float:
    """The one-way delays by which the last rank ends later, if all start at the same instant."""

    def seconds_with(each_way: float) -> float:
        start = traffic.highest(time.monotonic()) + 0.1 + each_way
        wire.set_delay(each_way)
        time.sleep(max(0, start - time.monotonic()))
        call()
        taken = traffic.highest(time.monotonic() - start)
        time.sleep(each_way)  # The last packets leave the wire.
        return taken

    return (seconds_with(delay) - seconds_with(0)) / delay


def measure_links(
    options: argparse.Namespace, wire: wide_area.Wire, rank: int, join: Callable[[], None]
) -> tuple[dict[str, list[str]], dict[str, list[str]], list[int]]:
    groups, connections = traffic.both_groups(join)
    check = traffic.busiest_bytes(dist.barrier)
    hops: dict[str, list[str]] = {call: [] for call in options.calls}
    sent: dict[str, list[str]] = {call: [] for call in options.calls}
    for call in options.calls:
        for nbytes in LINK_SIZES.values():
            step = traffic.step(call, nbytes, there_and_back=False)
            calls = [functools.partial(step, group) for group in groups]
            ours, theirs = map(traffic.busiest_bytes, calls)
            sent[call].append(marked(f"{ours:,} / {theirs:,}", ours - check > LINK_TARGET * theirs))
            ours, theirs = (round(count_hops(each, wire, options.delay)) for each in calls)
            hops[call].append(marked(f"{ours} / {theirs}", ours - 1 > LINK_TARGET * theirs))
    return hops, sent, connections


def links(options: argparse.Namespace) -> None:
    letters = "abcdefgh"
    with (
        tempfile.TemporaryDirectory() as folder,
        wide_area.wired_namespaces(letters, folder) as (names, wire),
    ):
        body = functools.partial(measure_links, options, wire)
        hops, sent, (ours, theirs) = hosts.run_on_hosts(
            names, body, letters, group_timeout=300, timeout=1800
        )[0]
    print(
        f"\nOurs / Gloo's, on 8 hosts. A figure in bold is over {LINK_TARGET} times Gloo's, beyond "
        f"the check, which is what a barrier takes.\n\nHops, of {options.delay * 1000:g} ms:"
    )
    print_table(list(LINK_SIZES), hops)
    print("\nBytes from the busiest host:")
    print_table(list(LINK_SIZES), sent)
    print(f"\nConnections of each rank: {marked(f'{ours} / {theirs}', ours > theirs)}")


def main() -> None:
    parts = {"times": times, "links": links}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="times or links; both by default")
    parser.add_argument("--calls", nargs="+", choices=traffic.CALLS, default=traffic.CALLS)
    parser.add_argument("--samples", type=int, default=7, help="of each time")
    parser.add_argument("--delay", type=float, default=0.2, help="seconds of one hop")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    for name in options.parts or parts:
        try:
            parts[name](options)
        except hosts.NoNamespaces as why:
            print(f"Skipping {name} across hosts: {why}.")


if __name__ == "__main__":
    main()
