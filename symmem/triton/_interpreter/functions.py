"""symmem.triton's functions under the interpreter, with NVSHMEM's meaning on one host."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import triton.language as tl

from ..._base import _C
from ..._base.errors import AsymmetryError, InvalidArgumentError
from ..._runtime.context import context
from ..._runtime.observers import COMPARISONS, Copy
from .. import _rules
from . import compat
from .launch import Get, RunningKernel, current, warn_at, with_nvshmem
from .programs import Wait
from .ptx import threads
from .regions import ByteRange, here, invalid

#: The index of each comparison is NVSHMEM's number for it.
_SYMBOLS = ("==", "!=", ">", "<=", "<", ">=")
#: NVSHMEM's teams of the world, of mapped peers and of the host: on one host they are the same.
_TEAMS = (0, 1, 2)
#: What torch's docstrings call set and add.
_TORCHS_SIGNAL_OPS = (0, 5)
_ANY_TENSOR = _C.collectives.OperandRules.ANY_CPU_TENSOR
_FLOATS = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _int32(value: int) -> tl.tensor:
    return compat.tensor_of(np.array([value], np.int32), tl.int32)


class _DeviceCall:
    """Reads and checks the arguments of one call."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.launch: RunningKernel = with_nvshmem(name)

    def integer(self, value: Any, parameter: str) -> int:
        """Reads a scalar integer. A pointer gives its tagged address."""
        value = _plain(value)
        if isinstance(value, int):
            return value
        is_tensor = isinstance(value, tl.tensor)
        if not is_tensor or value.type.is_block() or value.dtype.is_floating():
            kind = value.type if is_tensor else type(value).__name__
            raise invalid(
                self.name, f"needs a scalar integer or pointer for {parameter}, not {kind}"
            )
        return int(compat.array_of(threads.common(self.name, value)).item())

    def count(self, value: Any, parameter: str) -> int:
        if (number := self.integer(value, parameter)) < 0:
            raise invalid(self.name, f"has a negative {parameter}: {number}")
        return number

    def by_rule(self, rule: Callable[..., Any], *pointers: Any, **more: Any) -> Any:
        try:
            return rule(*(getattr(each, "dtype", tl.int64) for each in pointers), **more)
        except InvalidArgumentError as error:
            raise invalid(self.name, f"cannot run: {error}") from None

    def local(self, pointer: Any, parameter: str, nbytes: int, alignment: int = 1) -> ByteRange:
        address = self.integer(pointer, parameter) % (1 << 64)
        return self.launch.memory.range_at(self.name, address, nbytes, alignment)

    def symmetric(self, pointer: Any, parameter: str, nbytes: int, alignment: int = 1) -> ByteRange:
        own = self.local(pointer, parameter, nbytes, alignment)
        own.region.shared(self.name)
        return own

    def remote(self, pointer: Any, parameter: str, nbytes: int, pe: Any) -> ByteRange:
        own, rank = self.symmetric(pointer, parameter, nbytes), self.integer(pe, "pe")
        own.region.check_rank(self.name, rank)
        return ByteRange(own.region.on_rank(self.name, rank), own.offset, nbytes)

    def nbytes(self, dest: Any, source: Any, nelems: Any) -> int:
        return int(self.by_rule(_rules.itemsize, dest, source)) * self.count(nelems, "nelems")

    def signal(self, pointer: Any, value: Any, sig_op: Any, pe: Any) -> Callable[[], None]:
        """Checks a signal's arguments, and returns a function that sends it."""
        flag, rank = self.symmetric(pointer, "the signal", 8, 8), self.integer(pe, "pe")
        flag.region.check_rank(self.name, rank)
        bits, number = self.integer(value, "the value") % (1 << 64), self.integer(sig_op, "sig_op")
        if number in _TORCHS_SIGNAL_OPS:
            warn_at(
                here(),
                f"sig_op {number} is not one of NVSHMEM's, whatever torch's docstrings say. It "
                "adds between GPUs that are linked, as here, and does something else across "
                "the network: use SIGNAL_SET or SIGNAL_ADD",
            )
        elif number not in (_rules.SIGNAL_SET.value, _rules.SIGNAL_ADD.value):
            raise invalid(
                self.name, f"has sig_op {number}; expected SIGNAL_SET (9) or SIGNAL_ADD (10)"
            )
        op = "set" if number == _rules.SIGNAL_SET.value else "add"

        def send() -> None:
            there = flag.region.on_rank(self.name, rank).start + flag.offset
            with self.launch.checker.signal(self.name, there, adds=op == "add"):
                _C.one_sided.signal(flag.as_tensor(torch.uint64), bits, rank, op, None)

        return send

    def wait(self, pointer: Any, word_type: str, cmp: Any, value: Any) -> None:
        dtype = np.dtype(word_type)
        word = self.symmetric(pointer, "the word", dtype.itemsize, dtype.itemsize)
        handle, number = word.region.shared(self.name), self.integer(cmp, "the comparison")
        if not 0 <= number < len(_SYMBOLS):
            raise invalid(self.name, f"has comparison {number}; expected CMP_EQ (0) to CMP_GE (5)")
        symbol = _SYMBOLS[number]
        wanted = int(np.uint64(self.integer(value, "the value") % (1 << 64)).astype(dtype))
        seen = 0

        def ready() -> bool:
            nonlocal seen
            # Adding 0 is a load that acquires.
            own = word.as_tensor(getattr(torch, word_type))
            seen = int(_C.one_sided.atomic_fetch_add(own, 0, handle.rank, None).item())
            return COMPARISONS[symbol](seen, wanted)

        if not ready():
            what = f"{self.name}({symbol} {wanted}) at {here()} failed on rank {handle.rank}"
            where = f"byte {word.offset} of {word.region.name}"
            self.launch.programs.wait(
                Wait(ready, lambda: f"{what}: {where} was still {seen}", handle)
            )
            self.launch.programs.progress += 1
        condition = symbol, wanted, dtype.kind == "i"
        self.launch.checker.waited(self.name, word.address, word.nbytes, condition)
        self.launch.note_call(self.name, word, seen)

    def copy(self, kind: Copy, dest: ByteRange, source: ByteRange) -> tl.tensor:
        with self.launch.checker.copy(self.name, kind, dest.address, source.address, dest.nbytes):
            _copy(dest, source)
        self.launch.note_call(self.name, dest)
        return _int32(0)

    def check_team(self, team: Any) -> None:
        if (number := self.integer(team, "team")) not in _TEAMS:
            raise invalid(
                self.name, f"has team {number}; on the CPU there is only the world, team 0"
            )

    def collective(
        self,
        run: Callable[[_C.Group, float], None],
        dest: ByteRange | None = None,
        source: ByteRange | None = None,
        what: str = "",
        root: int = 0,
    ) -> None:
        """NVSHMEM writes to the caller's ``dest`` on each peer, so all must name the same one.

        ``reduce`` also reads the caller's ``source`` on each peer.
        """
        timeout = self.launch.timeout
        shared = {"dest": dest, "source": source} if self.name == "reduce" else {"dest": dest}
        place = " and ".join(
            f"byte {each.offset} of {each.region.nbytes}" for each in shared.values() if each
        )

        def call() -> None:
            world = context.groups.resolve(None)
            places = world.gather(f"{self.name}({what}) in a kernel", place.encode(), timeout)
            if len(set(places)) > 1:
                listing = "".join(f"\n  rank {r}: {each.decode()}" for r, each in enumerate(places))
                raise AsymmetryError(
                    f"{self.name} at {here()} has a different {' or '.join(shared)} on each "
                    f"rank:{listing}"
                )
            run(world, timeout)

        to, sent = (each.as_tensor(torch.uint8) if each else None for each in (dest, source))
        with self.launch.checker.collective(self.name, to, sent, root):
            self.launch.programs.collective(self.name, call)


def _copy(dest: ByteRange, source: ByteRange) -> None:
    ctypes.memmove(dest.address, source.address, dest.nbytes)


def my_pe() -> tl.tensor:
    with_nvshmem("my_pe")
    return _int32(dist.get_rank() if dist.is_initialized() else 0)


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def n_pes() -> tl.tensor:
    with_nvshmem("n_pes")
    return _int32(_ranks())


def ptr(pointer: tl.tensor, pe: tl.tensor) -> tl.tensor:
    call = _DeviceCall("ptr")
    call.by_rule(_rules.element_of, pointer, name="pointer")
    if isinstance(pe, tl.tensor) and pe.type.is_block() and pe.dtype.is_int():
        pointer, pe = tl.broadcast(pointer, pe)
        pes = compat.array_of(pe).astype(np.int64)
    else:
        pes = np.array([call.integer(pe, "pe")], np.int64)
    return compat.tensor_of(
        call.launch.memory.on_ranks(compat.array_of(pointer), pes), pointer.type
    )


def put(dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe: tl.tensor) -> tl.tensor:
    call = _DeviceCall("put")
    nbytes = call.nbytes(dest, source, nelems)
    there = call.remote(dest, "dest", nbytes, pe)
    return call.copy("put", there, call.local(source, "source", nbytes))


def get(dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe: tl.tensor) -> tl.tensor:
    call = _DeviceCall("get")
    nbytes = call.nbytes(dest, source, nelems)
    to = call.local(dest, "dest", nbytes)
    return call.copy("get", to, call.remote(source, "source", nbytes, pe))


def get_nbi(dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe: tl.tensor) -> tl.tensor:
    call = _DeviceCall("get_nbi")
    nbytes = call.nbytes(dest, source, nelems)
    to, there = call.local(dest, "dest", nbytes), call.remote(source, "source", nbytes, pe)
    if nbytes:
        with call.launch.checker.copy(call.name, "deferred get", to.address, there.address, nbytes):
            call.launch.gets.append(Get(to, there, here()))
    return _int32(0)


def putmem_signal_block(
    dst: tl.tensor,
    src: tl.tensor,
    size_bytes: tl.tensor,
    signal: tl.tensor,
    sig_val: tl.tensor,
    sig_op: tl.tensor,
    pe: tl.tensor,
) -> tl.tensor:
    call = _DeviceCall("putmem_signal_block")
    nbytes = call.count(size_bytes, "size_bytes")
    send_signal = call.signal(signal, sig_val, sig_op, pe)
    there = call.remote(dst, "dst", nbytes, pe)
    call.copy("signalled put", there, call.local(src, "src", nbytes))
    send_signal()
    return _int32(0)


def signal_op(
    sig_addr: tl.tensor, signal: tl.tensor, sig_op: tl.tensor, pe: tl.tensor
) -> tl.tensor:
    _DeviceCall("signal_op").signal(sig_addr, signal, sig_op, pe)()
    return _int32(0)


def wait_until(ivar: tl.tensor, cmp_op: tl.tensor, cmp_val: tl.tensor) -> tl.tensor:
    call = _DeviceCall("wait_until")
    call.wait(ivar, call.by_rule(_rules.word_type, ivar), cmp_op, cmp_val)
    return _int32(0)


def signal_wait_until(signal: tl.tensor, cmp: tl.tensor, cmp_val: tl.tensor) -> tl.tensor:
    _DeviceCall("signal_wait_until").wait(signal, "uint64", cmp, cmp_val)
    return _int32(0)


def fence() -> tl.tensor:
    """Puts are complete on return here, so they are in order already."""
    with_nvshmem("fence").checker.fence()
    return _int32(0)


def quiet() -> tl.tensor:
    launch = with_nvshmem("quiet")
    for each in launch.gets:
        each.deliver()
    launch.gets.clear()
    launch.checker.quiet()
    return _int32(0)


def barrier_all() -> tl.tensor:
    call = _DeviceCall("barrier_all")
    quiet()
    call.collective(lambda world, timeout: None)
    return _int32(0)


def sync_all() -> tl.tensor:
    """Waits as ``barrier_all`` does, but completes no transfer."""
    _DeviceCall("sync_all").collective(lambda world, timeout: None)
    return _int32(0)


def alltoall(
    team: tl.tensor, dest: tl.tensor, source: tl.tensor, nelems_per_pe: tl.tensor
) -> tl.tensor:
    call = _DeviceCall("alltoall")
    call.check_team(team)
    piece = call.nbytes(dest, source, nelems_per_pe)
    to = call.symmetric(dest, "dest", piece * _ranks())
    sent = call.symmetric(source, "source", piece * _ranks())
    if abs(to.address - sent.address) < to.nbytes:
        raise invalid(call.name, f"has a dest and a source that overlap, in {to.region.name}")

    def run(world: _C.Group, timeout: float) -> None:
        operands = to.as_tensor(torch.uint8), sent.as_tensor(torch.uint8)
        _C.collectives.run("all_to_all", world, operands, _ANY_TENSOR, timeout)

    call.collective(run, to, sent, f"{piece} bytes")
    return _int32(0)


def broadcast(
    team: tl.tensor, dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe_root: tl.tensor
) -> tl.tensor:
    call = _DeviceCall("broadcast")
    call.check_team(team)
    nbytes, root = call.nbytes(dest, source, nelems), call.integer(pe_root, "pe_root")
    to, sent = call.symmetric(dest, "dest", nbytes), call.symmetric(source, "source", nbytes)
    to.region.check_rank(call.name, root)

    def run(world: _C.Group, timeout: float) -> None:
        if world.rank == root:
            _copy(to, sent)
        operands = to.as_tensor(torch.uint8), root
        _C.collectives.run("broadcast", world, operands, _ANY_TENSOR, timeout)

    call.collective(run, to, sent, f"{nbytes} bytes, root {root}", root)
    return _int32(0)


def reduce(
    team: tl.tensor, dest: tl.tensor, source: tl.tensor, nreduce: tl.tensor, operation: tl.constexpr
) -> tl.tensor:
    call = _DeviceCall("reduce")
    call.check_team(team)
    element, op = call.by_rule(_rules.reduction, dest, source, operation=_plain(operation))
    dtype = _FLOATS.get(element) or getattr(torch, element)
    nbytes = call.nbytes(dest, source, nreduce)
    to = call.symmetric(dest, "dest", nbytes, dtype.itemsize)
    sent = call.symmetric(source, "source", nbytes, dtype.itemsize)
    if 0 < abs(to.address - sent.address) < nbytes:
        raise invalid(
            call.name, f"has a dest and a source that partly overlap, in {to.region.name}"
        )

    def run(world: _C.Group, timeout: float) -> None:
        _copy(to, sent)
        _C.collectives.run("all_reduce", world, (to.as_tensor(dtype), op), _ANY_TENSOR, timeout)

    call.collective(run, to, sent, f"{nbytes} bytes, {element}, {op}")
    return _int32(0)


def check_pad(pad: tl.tensor, needed: tl.tensor, size: object) -> None:
    """Checks ``program_barrier``'s pad. A GPU can check only ``size``, not the real one."""
    call, nbytes = "program_barrier", int(compat.array_of(needed).item())
    _rules.check_barrier_blocks(current(call).num_ctas)
    region, offset = current(call).memory.locate(call, int(compat.array_of(pad).item()))
    if not region.is_pad:
        raise invalid(call, f"needs pointers to signal pads, but was given one to {region.name}")
    real, told = region.nbytes - offset, int(compat.array_of(compat.cast(size, tl.int64)).item())
    if nbytes > min(real, told):
        has = f"{region.name} has {real}" if nbytes > real else f"it may count on only {told}"
        raise invalid(
            call,
            f"needs {nbytes} bytes, 4 for each program and rank, but {has}: {_rules.PAD_ADVICE}",
        )
