"""What symmem asks of tensors, modes, operators, groups and threads through private names."""

import copyreg
import ctypes
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from . import names


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """Counts the tensors and storage objects that refer to the storage."""
    return int(names._storage_use_count(names._storage_pointer(storage)))


def dispatches_itself(kind: Any) -> bool:
    """Whether a subclass of ``Tensor`` handles its own operators, as a DTensor or a fake does."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(wrapper: Any) -> list[torch.Tensor]:
    """The tensors inside a DTensor or the like."""
    inner = (getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0])
    return [each for each in inner if isinstance(each, torch.Tensor)]


def is_torchs_handle(kind: type) -> bool:
    """If torch has lost its handle's class, ``install`` fails, so no such handle has our memory."""
    return names.exists("SymmetricMemory") and kind is names.SymmetricMemory


def view_base(tensor: torch.Tensor) -> object:
    """Reads ``tensor._base`` without running a subclass's code."""
    return names._view_base.__get__(tensor)


def function_of_context(kind: type) -> type:
    """The ``autograd.Function`` whose ``ctx`` has this class."""
    return getattr(kind, "_forward_cls", kind)


def saved_tensor_attributes(node: object) -> list[str]:
    """The attributes that show an autograd node's saved tensors without unpacking them."""
    classes = type(node).__mro__[:-1]
    return [name for cls in classes for name in vars(cls) if name.startswith("_raw_saved_")]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's base if it is a view, or else the tensor. Dynamo can trace this."""
    return tensor if tensor._base is None else tensor._base


def is_custom_view(view: torch.Tensor) -> bool:
    """Whether an ``autograd.Function`` returned this view, or the view that it was taken from."""
    return bool(names._creation_of(view) == names._in_function)


@functools.cache
def _keys_of_lazy_values() -> tuple[object, ...]:
    return names.DispatchKey.Conjugate, names.DispatchKey.Negative, names.DispatchKey.ZeroTensor


def resolve_lazy_values() -> None:
    """A dispatch mode calls this before it runs an operator. Inside a mode, torch ignores lazy
    conjugation and negation, so a kernel that makes such a view, as ``pinv`` does, goes wrong.
    """
    for key in _keys_of_lazy_values():
        names._exclude_key(key, False)


def is_making_graph() -> bool:
    """Whether ``make_fx`` is tracing on this thread. torch's own test would import the compiler."""
    key = names._mode_key.PROXY
    return names._mode_of(key) is not None or names._early_mode_of(key) is not None


def a_mode_traces() -> bool:
    """Whether a dispatch mode keeps this thread's calls from really running."""
    return is_making_graph() or names._mode_of(names._mode_key.FAKE) is not None


def is_functionalizing() -> bool:
    key = names._mode_key.FUNCTIONAL
    return names._mode_of(key) is not None or names._early_mode_of(key) is not None


def operator_name(target: object) -> str | None:
    """Returns an operator's ``namespace::name``, without any overload, or else ``None``."""
    if isinstance(target, names.OpOverload):
        target = target.overloadpacket
    if isinstance(target, names._OpOverloadPacket):
        return str(names._packet_name(target))
    return f"higher_order::{target.name()}" if isinstance(target, names._HigherOrder) else None


def parameters_of(operator: object) -> dict[str, object]:
    """Maps an operator's parameters, in order, to their defaults."""
    return {each.name: each.default_value for each in names._schema(operator).arguments}


def written_by(operator: object) -> set[str]:
    """Names the parameters that an operator's schema marks as written."""
    parameters = names._schema(operator).arguments
    return {each.name for each in parameters if each.alias_info and each.alias_info.is_write}


def has_meta_kernel(name: str) -> bool:
    entry = names._library_entries.find(name)
    return bool(entry.fake_impl.kernel or names._has_kernel(name, "Meta"))


def runs_on_the_cpu(operator: Any) -> bool:
    return bool(names._has_computed_kernel(operator.name(), "CPU"))


def is_composite(operator: Any) -> bool:
    """Whether the operator's kernel for the CPU only calls other operators."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU")
    return [names._has_kernel(operator.name(), key) for key in keys] == [True, False, False]


def run_on_the_cpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the operator's CPU kernel directly, so that no dispatch mode sees the call."""
    return operator.redispatch(names._key_set(names.DispatchKey.CPU), *args, **kwargs)


def live_process_groups() -> dict[dist.ProcessGroup, object]:
    """The process groups of this rank that have not been destroyed, as the keys of a dict."""
    return getattr(*names.place_of("process_groups")).pg_map  # type: ignore[no-any-return]


def set_world_ranks(group: dist.ProcessGroup, ranks: list[int]) -> None:
    """Corrects torch's list of a group's ranks, which a reconfiguration leaves as it was."""
    numbers = {world_rank: rank for rank, world_rank in enumerate(ranks)}
    getattr(*names.place_of("process_groups")).pg_group_ranks[group] = numbers


def group_count() -> int:
    """The number by which torch names the next group. It must be the same on all ranks."""
    return int(getattr(*names.place_of("process_groups")).group_count)


def set_group_count(count: int) -> None:
    getattr(*names.place_of("process_groups")).group_count = count


#: For the group that ``shrink_group`` is about to make: its name, and the count to restore.
_shrunk_groups: list[tuple[str, int]] = []


def expect_shrunk_group(backend_name: str, group_name: str) -> None:
    """A backend calls this last thing in its ``shrink``, with a name that its members agree on."""
    _mend_shrunk_groups(backend_name)
    _shrunk_groups[:] = [(group_name, group_count())]


@functools.cache
def _mend_shrunk_groups(backend_name: str) -> None:
    """Wraps the function that puts a shrunk backend into a new group, for that backend alone.

    torch registers any CPU backend there as Gloo, and DDP's logger then reads it as one and
    crashes. It lists the group's ranks by the numbers that they had before. It may give two groups
    one name. And it changes its count of groups, so that later groups would have different names on
    different ranks, or find the store's keys of earlier ones.
    """
    usual, register = names._make_shrunk_group, names._register_backend
    set_default, set_name, set_desc = (
        names._set_default_backend,
        names._set_group_name,
        names._set_group_desc,
    )

    @functools.wraps(usual)
    def make(backend: Any, world_ranks: list[int], metadata: dict[str, Any], *rest: Any) -> Any:
        if backend.name() != backend_name:
            return usual(backend, world_ranks, metadata, *rest)
        # The caller goes on to use the list and the dict.
        metadata["new_group_name"], count = _shrunk_groups.pop()
        world_ranks[:] = backend.options.global_ranks_in_group
        set_group_count(count)
        as_gloo = usual(backend, world_ranks, metadata, *rest)
        getattr(*names.place_of("process_groups")).pg_backend_config.pop(as_gloo, None)
        group = dist.ProcessGroup(as_gloo.get_group_store(), backend.rank(), backend.size())
        register(group, torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        set_default(group, dist.ProcessGroup.BackendType.CUSTOM)
        set_name(group, as_gloo.group_name)
        set_desc(group, as_gloo.group_desc)
        return group

    setattr(*names.place_of("_make_shrunk_group"), make)


def backends_being_created() -> dict[str, str]:
    """Returns the backend that ``init_process_group`` or ``new_group`` is making for each device.

    No interface tells a backend about the others in its group: torch has them only in a
    ``BackendConfig`` on the stack, and calls a registered backend once for all its devices. If
    none is found there, the result is empty, and the backend serves only the CPU.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == dist.BackendConfig.__module__:
            for value in frame.f_locals.values():
                if isinstance(value, dist.BackendConfig):
                    return dict(value.get_device_backend_map())
    return {}


def source_rank(work: dist.Work) -> int:
    """Returns a finished receive's sender, in its group. The public method warns of deprecation."""
    return int(names._source_rank(work)())


def lazy_gloo(store: dist.Store, rank: int, size: int, interface: str) -> object:
    """Makes a Gloo group that only sends and receives, and that connects at its first use.

    An empty ``interface`` means the address of the host's name.
    """
    options, gloo = names._GlooOptions(), dist.ProcessGroupGloo
    options._threads = 0  # They would only run collectives.
    options._timeout = timedelta(days=1)  # The caller keeps the deadlines.
    options._devices = [
        gloo.create_device(interface=interface, lazy_init=True)
        if interface
        else gloo.create_default_device(lazy_init=True)
    ]
    return gloo(store, rank, size, options)


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    """``options`` is a ``Backend.Options``."""
    names._backend_timeout(options)  # This raises if torch has lost the attribute.
    options._timeout = timeout


def let_backend_options_be_copied() -> None:
    """torch 2.13's ``split_group`` copies a backend's options, as only its own backends allow."""

    def reduce(options: Any) -> Any:
        state = {name: getattr(options, name) for name in ("global_ranks_in_group", "group_name")}
        return type(options), (options.backend, names._backend_timeout(options)), (None, state)

    copyreg.pickle(names._BackendOptions, reduce)


def symmetric_workspaces() -> list[torch.Tensor]:
    """The tensors that ``get_symm_mem_workspace`` keeps, one for each group."""
    return [tensor for tensor in names._workspaces.values() if tensor is not None]


def drop_symmetric_workspaces() -> None:
    """Drops the workspaces of ``get_symm_mem_workspace``, which remakes each when it is needed."""
    names._workspaces.clear()


def wrap_symmetric_get(wrapper: Callable[..., None]) -> None:
    """``wrapper`` is given torch's own ``symm_mem.get`` first. Before torch 2.14 there is none."""
    if usual := getattr(names._symmetric_memory, "get", None):
        names._symmetric_memory.get = functools.wraps(usual)(functools.partial(wrapper, usual))


@functools.cache
def frame_function(name: str) -> Callable[[FrameType, Any], Any]:
    """Returns CPython's ``PyFrame_GetVar`` or ``PyFrame_LocalsToFast``. A call keeps the GIL."""
    signatures: dict[str, tuple[Any, Any]] = {
        "PyFrame_GetVar": (ctypes.py_object, ctypes.py_object),
        "PyFrame_LocalsToFast": (None, ctypes.c_int),
    }
    result, argument = signatures[name]
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, argument)((name, ctypes.pythonapi))


def thread_drops_pickling_errors() -> bool:
    """Whether this thread feeds a ``multiprocessing.Queue``. An executor's queue reports them.

    A queue starts its thread by itself and has no hook, so we look at the thread's arguments.
    """
    arguments = names._thread_arguments(threading.current_thread())
    return any(each is names._print_pickling_error for each in arguments)


#: A trace function, as ``sys.settrace`` takes it.
TraceFunction = Callable[[FrameType, str, object], Any]


def trace_other_threads(function: TraceFunction) -> None:
    """Acts as if every other thread of Python's had called ``sys.settrace(function)``."""
    own = sys.gettrace()
    if sys.version_info >= (3, 12):
        # Python 3.12 traces no instructions unless some frame has asked for that beforehand.
        # It must be one that never runs: 3.12.1 crashes in such a frame once tracing has ended.
        unstarted: Any = (each for each in [None])
        unstarted.gi_frame.f_trace_opcodes = True
        names.look_up("sys._settraceallthreads")(function)
    else:
        _trace_all_threads(function)
    sys.settrace(own)


def _start_tracing(function: TraceFunction, frame: FrameType, *_: object) -> int:
    sys.settrace(function)
    function(frame, "line", None)
    return 0


_NativeTracer = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_int, ctypes.c_void_p
)
_native_tracer = _NativeTracer(_start_tracing)


def _trace_all_threads(function: TraceFunction) -> None:
    """Does what ``sys._settraceallthreads`` does from Python 3.12, through CPython's C API."""
    address = ctypes.c_void_p

    def native(name: str, *parameters: Any) -> Callable[..., Any]:
        return ctypes.PYFUNCTYPE(address, *parameters)((name, ctypes.pythonapi))

    set_trace = native("_PyEval_SetTrace", address, _NativeTracer, ctypes.py_object)
    interpreter = native("PyInterpreterState_Get")()
    states: list[int | None] = []
    first = map(native("PyInterpreterState_ThreadHead", address), [interpreter])
    rest = map(native("PyThreadState_Next", address), itertools.takewhile(bool, states))
    listed = map(states.append, itertools.chain(first, rest))
    traced = map(
        set_trace, filter(None, states), *map(itertools.repeat, (_native_tracer, function))
    )
    # No bytecode runs inside this call, so no thread can end and free its state in the meantime.
    list(itertools.chain(listed, traced))
