"""Each GPU has a generator of its own, so drawing on one leaves the host's sequence as it was.

The state is a seed and an offset, as on a GPU, since DTensor reads and writes those. The values
are not a GPU's: each operator seeds the CPU's generator from the state, and advances the offset.
"""

import hashlib
import secrets
import struct
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from .._base import compat as base
from . import card, compat, patches
from .card import HOST

_Native = torch.Generator
_STATE = struct.Struct("<QQ")
#: torch's seed for a generator that was given none.
_DEFAULT_SEED = 67280421310721

_by_key: "weakref.WeakValueDictionary[int, CudaGenerator]" = weakref.WeakValueDictionary()
#: This guards the CPU's default generator, which an operator on a GPU borrows.
_lock = threading.RLock()


class CudaGenerator(_Native):
    def __new__(cls, device: torch.device) -> "CudaGenerator":
        return super().__new__(cls)

    def __init__(self, device: torch.device) -> None:
        self._device, self._seed, self._offset = device, _DEFAULT_SEED, 0
        _by_key[compat.generator_key(self)] = self

    def __reduce__(self) -> Any:
        return CudaGenerator, (self._device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> "CudaGenerator":
        self._seed, self._offset = seed % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "CudaGenerator":
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        packed = _STATE.pack(self._seed, self._offset)
        return torch.tensor(list(packed), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> "CudaGenerator":
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    def clone_state(self) -> "CudaGenerator":
        return CudaGenerator(self._device).set_state(self.get_state())

    def next_seed(self) -> int:
        """The CPU's generator uses only 32 bits of a seed, so the state is hashed."""
        digest = hashlib.blake2b(_STATE.pack(self._seed, self._offset), digest_size=4).digest()
        self._offset += 4
        return int.from_bytes(digest, "little")


def _make_generator(device: Any = "cpu") -> torch.Generator:
    device = torch.device(device)
    return CudaGenerator(device) if device.type == "cuda" else _Native(device)


def draw(func: Any, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a random operator with the generator that it would use on its device."""
    __tracebackhide__ = True
    given = next((each for each in (*args, *kwargs.values()) if isinstance(each, _Native)), None)
    ours = None if given is None else _by_key.get(compat.generator_key(given))
    if given is not None and (ours is None) != (index == HOST):
        expected, found = ("cpu", "cuda") if index == HOST else ("cuda", "cpu")
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")
    with _lock:
        if ours is not None:
            _Native.manual_seed(ours, ours.next_seed())
        if given is not None or index == HOST:
            return func(*args, **kwargs)
        borrowed, own = torch.default_generator, torch.cuda.default_generators[index]
        assert isinstance(own, CudaGenerator)
        with base.without_torch_dispatch():
            state = borrowed.get_state()
        borrowed.manual_seed(own.next_seed())
        try:
            return func(*args, **kwargs)
        finally:
            borrowed.set_state(state)


def install() -> None:
    generators = tuple(CudaGenerator(device) for device in card.GPUS)
    for generator in generators:
        generator.seed()
    patches.export(torch.cuda, default_generators=generators)
    vars(torch)["Generator"] = patches.stand_in(_Native, _make_generator)
