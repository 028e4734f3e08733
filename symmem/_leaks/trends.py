"""Decides which sites keep more and more, from what was held between the steps.

The total would not do: a batch that varies, or gradients that come and go, hide a small leak in it.
The measured steps are divided into three *parts*, and a leak must show in each of them.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .._runtime.accounting import AllocationRecord

#: What is held between two steps, by the id of the buffer.
Sample = Mapping[int, AllocationRecord]
_Site = tuple[str, torch.device]

_PARTS = 3


class Growth(NamedTuple):
    #: The buffers, of any sample, whose sites have grown.
    buffers: set[int]
    #: Those of them that were added beside others that come and go, and have replaced nothing.
    piled_up: set[int]


def keeps_rising(amounts: Sequence[int]) -> bool:
    """Whether an amount never falls, and rises in every part: regularly, or in half of the steps.

    A buffer that is kept at the size of the largest batch so far does neither.
    """
    rises = [after - before for before, after in itertools.pairwise(amounts)]
    by_part = [amounts[last] - amounts[first] for first, last in _parts(len(rises))]
    if min(rises) < 0 or min(by_part) <= 0:
        return False
    rising = [step for step, rise in enumerate(rises) if rise]
    if 2 * len(rising) >= len(rises):
        return True
    period = rising[1] - rising[0]
    return rising == list(range(rising[0] % period, len(rises), period))


def _parts(steps: int) -> list[tuple[int, int]]:
    """For each part, the numbers of the samples before and after it."""
    count = min(_PARTS, steps)
    return list(itertools.pairwise(steps * part // count for part in range(count + 1)))


def of_bytes(samples: Sequence[Sample]) -> Growth:
    if keeps_rising([sum(each.nbytes for each in sample.values()) for sample in samples]):
        return Growth(set().union(*samples), set())
    growth = Growth(set(), set())
    for sizes in _by_site(samples, [{k: r.nbytes for k, r in each.items()} for each in samples]):
        if keeps_rising([sum(each.values()) for each in sizes]) or _one_keeps_rising(sizes):
            growth.buffers.update(*sizes)
        elif piled_up := _piled_up(sizes):
            growth.buffers.update(*sizes)
            growth.piled_up.update(piled_up)
    return growth


def of_nodes(samples: Sequence[Sample], nodes: Sequence[dict[int, int]]) -> set[int]:
    """Returns the buffers whose sites hold more and more nodes of autograd's graphs."""
    for counts in itertools.chain([list(nodes)], _by_site(samples, nodes)):
        if keeps_rising([sum(each.values()) for each in counts]):
            return set().union(*counts)
    return set()


def _by_site(
    samples: Sequence[Sample], amounts: Sequence[dict[int, int]]
) -> Iterator[list[dict[int, int]]]:
    """Yields the amounts of each site in turn. One step is too few to tell a site's trend."""
    if len(samples) <= 2 or not any(amounts):
        return
    new = [each for key, each in samples[-1].items() if key not in samples[0]]
    # A site that replaces what another made beforehand, as in a ring of slots, answers for that.
    counts = collections.Counter((each.site, each.device, each.nbytes) for each in new)
    heirs = {(device, nbytes): site for (site, device, nbytes), _ in counts.most_common()[::-1]}
    at_work = {each.site for each in new}
    sites: dict[_Site, list[dict[int, int]]]
    sites = collections.defaultdict(lambda: [{} for _ in samples])
    for index, (sample, sizes) in enumerate(zip(samples, amounts, strict=True)):
        for key, amount in sizes.items():
            site, device = (record := sample[key]).site, record.device
            if key in samples[0] and key not in samples[-1] and site not in at_work:
                site = heirs.get((device, record.nbytes), site)
            sites[site, device][index][key] = amount
    yield from sites.values()


def _one_keeps_rising(sizes: Sequence[dict[int, int]]) -> bool:
    """Whether one of a site's buffers keeps being resized, or replaced with a larger one."""
    resized = [key for key, size in sizes[-1].items() if sizes[0].get(key, size) < size]
    if any(keeps_rising([each.get(key, 0) for each in sizes]) for key in resized):
        return True
    replaced = [
        [after[key] for key in sorted(after.keys() - before.keys(), key=abs)]
        for before, after in itertools.pairwise(sizes)
    ]
    # In fewer steps, batches would too often rise by chance.
    return len(replaced) > 2 * _PARTS and any(map(keeps_rising, zip(*replaced, strict=False)))


def _piled_up(sizes: Sequence[dict[int, int]]) -> set[int]:
    """If each part has left buffers behind, returns those of all but the last part.

    A full window leaves buffers behind too, but it drops as many that it had held for long.
    """
    parts, last = _parts(len(sizes) - 1), sizes[-1].keys()
    left = [(last & sizes[after].keys()) - sizes[before].keys() for before, after in parts]
    if not all(left):
        return set()
    for (earlier, before), (_, after), kept in zip(parts, parts[1:], left[1:], strict=False):
        dropped = sum(
            len(
                (sizes[step].keys() - sizes[step + 1].keys())
                & sizes[step - before + earlier].keys()
            )
            for step in range(before, after)
        )
        if 2 * dropped > len(kept):
            return set()
    return set().union(*left[:-1])
