"""What a check works with on one rank."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..._api.tensors import empty_like
from .targets import Target


@dataclass(frozen=True)
class Timing:
    """The times of one collective at one size. Bus bandwidths are as in nccl-tests."""

    collective: str
    #: The size of the larger operand.
    nbytes: int
    microseconds: float
    bus_gb_per_s: float
    peer_microseconds: float
    peer_bus_gb_per_s: float


class Trial:
    """A check notes what is wrong and goes on, so that the ranks stay in step."""

    def __init__(self, target: Target, largest: int, timeout: float, *, with_nccl: bool) -> None:
        self.target = target
        self.largest = largest
        self.timeout = timeout
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.left, self.right = (self.rank - 1) % self.ranks, (self.rank + 1) % self.ranks
        #: The library that gives the expected results, its group, and where its tensors are.
        self.peer = "NCCL" if with_nccl else "Gloo"
        self.peer_group = dist.new_group(backend="nccl") if with_nccl else dist.group.WORLD
        self.peer_device = target.plain_device if with_nccl else torch.device("cpu")
        self.problems: list[str] = []
        self.timings: list[Timing] = []
        self._generator = torch.Generator().manual_seed(self.rank)

    def numbers(self, count: int) -> torch.Tensor:
        """Draws new small integers, whose sums are exact, on each call and each rank."""
        return torch.randint(1, 100, (count,), generator=self._generator, dtype=torch.float32)

    def symmetric(self, values: torch.Tensor) -> torch.Tensor:
        return empty_like(values, device=self.target.device).copy_(values)

    def for_peer(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.peer_device, copy=True)

    def of_all_ranks(self, values: torch.Tensor) -> torch.Tensor:
        """Stacks every rank's ``values`` on the CPU. The reference library moves them."""
        rows = [self.for_peer(values) for _ in range(self.ranks)]
        dist.all_gather(rows, self.for_peer(values), self.peer_group)
        return torch.stack(rows).cpu()

    def barrier(self) -> None:
        """Returns once all ranks' devices are idle. It makes no call of symmem's."""
        self.target.synchronize()
        dist.barrier()

    def expect(self, holds: object, otherwise: str) -> None:
        if not holds:
            self.problems.append(otherwise)

    def expect_equal(self, what: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
        actual, expected = actual.cpu().flatten(), expected.cpu().flatten()
        if wrong := int((differs := actual != expected).sum()):
            first = int(differs.nonzero()[0])
            self.problems.append(
                f"{what}: {wrong:,} of {len(actual):,} elements are wrong; element {first:,} is "
                f"{actual[first].item()}, not {expected[first].item()}"
            )
