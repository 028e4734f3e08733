"""Every private interface of torch and CPython that symmem uses. No other module calls one.

Most are declared below, each with its type and its path, and are looked up at their first use. So a
release that drops one breaks only the feature that needs it, with an error that names the version.
"""

import ctypes
import functools
import importlib
import inspect
import multiprocessing
import platform
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from traceback import StackSummary
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import torch
import torch.distributed as dist

from .errors import BackendUnavailableError


def _unsupported(path: str) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"symmem needs {path}, which torch {torch.__version__} on Python "
        f"{platform.python_version()} does not have. It is written for torch 2.11 to 2.14: use one "
        "of those, or a newer symmem"
    )


try:  # These two are base classes, so they are needed at import.
    from torch._C._distributed_c10d import Backend as Backend
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
except ImportError as error:
    raise _unsupported(f"{error.name}") from error

F = TypeVar("F", bound=Callable[..., object])
_Guard = Callable[[], AbstractContextManager[None]]

# Tensors and storages.
dlpack_exchange_api: Annotated[object, "torch.Tensor.__dlpack_c_exchange_api__"]
is_fake: Annotated[Callable[[object], bool], "torch._subclasses.fake_tensor.is_fake"]
is_view: Annotated[Callable[[torch.Tensor], bool], "torch.Tensor._is_view"]
negated_view: Annotated[Callable[[torch.Tensor], torch.Tensor], "torch._neg_view"]
tensor_use_count: Annotated[Callable[[torch.Tensor], int], "torch.Tensor._use_count"]
#: Its methods and properties run no subclass's overrides.
TensorBase: Annotated[Any, "torch._C.TensorBase"]
sparse_indices: Annotated[Callable[[torch.Tensor], torch.Tensor], "torch._C.TensorBase._indices"]
sparse_values: Annotated[Callable[[torch.Tensor], torch.Tensor], "torch._C.TensorBase._values"]
_view_base: Annotated[Any, "torch._C.TensorBase._base"]
_storage_use_count: Annotated[Callable[[int], int], "torch._C._storage_Use_Count"]

# Modes, autograd and the compiler.
count_function_modes: Annotated[Callable[[], int], "torch._C._len_torch_function_stack"]
DispatchKey: Annotated[Any, "torch._C.DispatchKey"]
_exclude_key: Annotated[Any, "torch._C._dispatch_tls_set_dispatch_key_excluded"]
_key_set: Annotated[Any, "torch._C.DispatchKeySet"]
count_dispatch_modes: Annotated[Callable[[], int], "torch._C._len_torch_dispatch_stack"]
_mode_key: Annotated[Any, "torch._C._TorchDispatchModeKey"]
_mode_of: Annotated[Callable[[object], object], "torch._C._get_dispatch_mode"]
_early_mode_of: Annotated[Callable[[object], object], "torch._ops._get_dispatch_mode_pre_dispatch"]
default_device_type: Annotated[Callable[[], str], "torch._C._get_default_device"]
dispatch_modes: Annotated[
    Callable[[], list[object]], "torch.utils._python_dispatch._get_current_dispatch_mode_stack"
]
pop_dispatch_mode: Annotated[Callable[[None], object], "torch._C._pop_torch_dispatch_stack"]
push_dispatch_mode: Annotated[Callable[[object], None], "torch._C._push_on_torch_dispatch_stack"]
without_torch_function: Annotated[_Guard, "torch._C.DisableTorchFunction"]
without_torch_dispatch: Annotated[_Guard, "torch._C._DisableTorchDispatch"]
below_autograd: Annotated[_Guard, "torch._C._AutoDispatchBelowAutograd"]
#: The base of the autograd nodes that are written in Python.
FunctionBase: Annotated[type, "torch._C._FunctionBase"]
is_jit_tracing: Annotated[Callable[[], bool], "torch._C._is_tracing"]
increment_version: Annotated[Callable[..., None], "torch._C._increment_version"]
RecordFunction: Annotated[Any, "torch._C._profiler._RecordFunctionFast"]
profiler_is_on: Annotated[bool, "torch.autograd.profiler._is_profiler_enabled"]
dual_level: Annotated[int, "torch.autograd.forward_ad._current_level"]
#: -1 outside a backward pass.
backward_pass: Annotated[Callable[[], int], "torch._C._current_graph_task_id"]
any_dispatch_mode_is_on: Annotated[bool, "torch.utils._python_dispatch._is_in_torch_dispatch_mode"]
traced_stack: Annotated[Callable[[], StackSummary], "torch._guards.TracingContext.extract_stack"]
_register_effect: Annotated[Any, "torch.library.Library._register_effectful_op"]
_ordered: Annotated[Any, "torch._library.effects.EffectType.ORDERED"]
FunctionalMode: Annotated[Any, "torch._subclasses.functional_tensor.FunctionalTensorMode"]
UnsupportedOperator: Annotated[Any, "torch._subclasses.fake_tensor.UnsupportedOperatorException"]
_library_entries: Annotated[Any, "torch._library.simple_registry.singleton"]
_has_kernel: Annotated[Any, "torch._C._dispatch_has_kernel_for_dispatch_key"]
_has_computed_kernel: Annotated[Any, "torch._C._dispatch_has_computed_kernel_for_dispatch_key"]
OpOverload: Annotated[Any, "torch._ops.OpOverload"]
_OpOverloadPacket: Annotated[Any, "torch._ops.OpOverloadPacket"]
_HigherOrder: Annotated[Any, "torch._ops.HigherOrderOperator"]
#: What ``tensor.data`` is in Dynamo's graphs.
data_attribute: Annotated[Any, "torch._C._autograd._get_data_attr"]
_creation_of: Annotated[Any, "torch._C._autograd._get_creation_meta"]
_in_function: Annotated[Any, "torch._C._autograd.CreationMeta.IN_CUSTOM_FUNCTION"]
is_alias_of: Annotated[Callable[[torch.Tensor, torch.Tensor], bool], "torch._C._is_alias_of"]
tree_leaves: Annotated[Callable[[Any], list[Any]], "torch.utils._pytree.tree_leaves"]
tree_map: Annotated[Callable[[Any, Any], Any], "torch.utils._pytree.tree_map"]
#: It adds no guard for a symbolic size. It is public, but importing its module takes a second.
known_to_hold: Annotated[
    Callable[[bool], bool], "torch.fx.experimental.symbolic_shapes.statically_known_true"
]
_translator: Annotated[Any, "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx"]
#: It gives the callback with which Dynamo is to compile a frame, or to find its compiled code.
choose_callback: Annotated[Any, "torch._dynamo.eval_frame._callback_from_stance"]
_Callback: Annotated[Any, "torch._dynamo.convert_frame.CatchErrorsWrapper"]
_backend_named: Annotated[Any, "torch._dynamo.backends.registry.lookup_backend"]
_Inductor: Annotated[Any, "torch._TorchCompileInductorWrapper"]
_set_strategy: Annotated[Any, "torch._C._dynamo.eval_frame.set_code_exec_strategy"]
_Strategy: Annotated[Any, "torch._C._dynamo.eval_frame._FrameExecStrategy"]
_skip: Annotated[Any, "torch._C._dynamo.eval_frame._FrameAction.SKIP"]

# CUDA. Only a build of torch for CUDA has the last two.
cuda_is_in_bad_fork: Annotated[Callable[[], bool], "torch.cuda._is_in_bad_fork"]
cuda_raw_stream: Annotated[Callable[[int], int], "torch._C._cuda_getCurrentRawStream"]
NcclBackend: Annotated[Any, "torch._C._distributed_c10d.ProcessGroupNCCL"]

# Process groups.
_c10d: Annotated[ModuleType, "torch.distributed.distributed_c10d"]
process_groups: Annotated[object, "torch.distributed.distributed_c10d._world"]
#: The attribute of that which has the default group. A stand-in for it may lack it.
DEFAULT_GROUP = "_default_pg"
group_named: Annotated[
    Callable[[str], dist.ProcessGroup], "torch._C._distributed_c10d._resolve_process_group"
]
store_of: Annotated[
    Callable[[dist.ProcessGroup], dist.Store],
    "torch.distributed.distributed_c10d._get_process_group_store",
]
set_default_backend: Annotated[Any, "torch.distributed.ProcessGroup._set_default_backend"]
backend_of: Annotated[Any, "torch.distributed.ProcessGroup._get_backend"]
register_backend: Annotated[Any, "torch.distributed.ProcessGroup._register_backend"]
AllgatherOptions: Annotated[Callable[[], object], "torch._C._distributed_c10d.AllgatherOptions"]
Future: Annotated[Any, "torch._C.Future"]
set_unwrap_function: Annotated[Any, "torch.futures.Future._set_unwrap_func"]
count_unwaited_works: Annotated[
    Callable[[], int], "torch._C._distributed_c10d._get_work_registry_size"
]
works_are_registered: Annotated[
    Callable[[], bool], "torch._C._distributed_c10d._allow_inflight_collective_as_graph_input"
]
register_work: Annotated[
    Callable[[torch.Tensor, dist.Work], None], "torch._C._distributed_c10d._register_work"
]

# torch's own symmetric memory.
_symmetric_memory: Annotated[ModuleType, "torch.distributed._symmetric_memory"]
SymmetricMemory: Annotated[Any, "torch._C._distributed_c10d._SymmetricMemory"]
scaled_mm: Annotated[Callable[..., torch.Tensor], "torch._scaled_mm"]
to_dtypes: Annotated[
    Any, "torch.distributed._symmetric_memory._maybe_convert_scalar_types_to_dtypes"
]
symmetric_backend: Annotated[
    Callable[[torch.device], str | None], "torch.distributed._symmetric_memory.get_backend"
]

# CPython.
WorkerFinalizer: Annotated[Callable[..., object], "multiprocessing.util.Finalize"]
_print_pickling_error: Annotated[object, "multiprocessing.queues.Queue._on_queue_feeder_error"]
frames_by_thread: Annotated[Callable[[], dict[int, FrameType]], "sys._current_frames"]

_this = sys.modules[__name__]
#: The path of each name above.
PATHS = {name: hint.__metadata__[0] for name, hint in inspect.get_annotations(_this).items()}


#: The private methods that symmem's subclasses override. torch calls them, so we name them there.
OVERRIDDEN = (
    "torch.distributed.ProcessGroup._device_types",
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.ProcessGroup._wait_for_pending_works",
    "torch.utils._python_dispatch.TorchDispatchMode._should_skip_dynamo",
)


def look_up(path: str) -> Any:
    """Imports only what is not loaded yet, so that it also works while the interpreter exits."""
    root, *names = path.split(".")
    found: Any = {"torch": torch, "sys": sys, "multiprocessing": multiprocessing}[root]
    try:
        for name in names:
            if isinstance(found, ModuleType) and not hasattr(found, name):
                importlib.import_module(f"{found.__name__}.{name}")
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise _unsupported(path) from error
    return found


def _member(owner: Any, name: str) -> Any:
    """For an object's attribute, or a variable that torch may rebind: it is read each time."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        where = getattr(owner, "__name__", type(owner).__name__)
        raise _unsupported(f"{where}.{name}") from error


if not TYPE_CHECKING:  # Or mypy would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in PATHS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = globals()[name] = look_up(PATHS[name])
        return found


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """How many tensors and storage objects refer to the storage."""
    return int(_this._storage_use_count(_member(storage, "_cdata")))


def view_base(tensor: torch.Tensor) -> object:
    """``tensor._base``, without running a subclass's code."""
    return _this._view_base.__get__(tensor)


def function_of_context(kind: type) -> type:
    """The ``autograd.Function`` whose ``ctx`` has this class."""
    return getattr(kind, "_forward_cls", kind)


def saved_tensor_attributes(node: object) -> list[str]:
    """The attributes that show an autograd node's saved tensors without unpacking them."""
    classes = type(node).__mro__[:-1]
    return [name for cls in classes for name in vars(cls) if name.startswith("_raw_saved_")]


@functools.cache
def frame_function(name: str) -> Callable[[FrameType, Any], Any]:
    """``PyFrame_GetVar`` or ``PyFrame_LocalsToFast``. A call keeps the GIL."""
    signatures: dict[str, tuple[Any, Any]] = {
        "PyFrame_GetVar": (ctypes.py_object, ctypes.py_object),
        "PyFrame_LocalsToFast": (None, ctypes.c_int),
    }
    result, argument = signatures[name]
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, argument)((name, ctypes.pythonapi))


def thread_drops_pickling_errors() -> bool:
    """Whether this thread feeds a ``multiprocessing.Queue``. An executor's queue reports them."""
    arguments = getattr(threading.current_thread(), "_args", ())
    return any(each is _this._print_pickling_error for each in arguments)


def hide_from_compiler(*functions: Callable[..., object]) -> None:
    """Has ``torch.compile`` run these, and what they call, as they are. It imports no compiler."""
    for function in functions:
        _this._set_strategy(function.__code__, _this._Strategy(_this._skip, _this._skip))


def keep_out_of_graphs(why: str, *functions: Callable[..., object]) -> None:
    """As ``torch.compiler.disable``, but in place: it costs a call nothing, and imports nothing."""
    hide_from_compiler(*functions)
    for function in functions:
        vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=why)


def run_while_compiling(function: F) -> F:
    """As ``torch.compiler.assume_constant_result``, which would import the compiler."""
    vars(function).update(_dynamo_marked_constant=True)
    return function


@functools.cache
def _keys_of_lazy_values() -> tuple[object, ...]:
    return _this.DispatchKey.Conjugate, _this.DispatchKey.Negative, _this.DispatchKey.ZeroTensor


def resolve_lazy_values() -> None:
    """In a dispatch mode, before it runs an operator. torch has turned off its handling of
    conjugated and negated views there, so a kernel that makes one, as ``pinv`` does, goes wrong.
    """
    for key in _keys_of_lazy_values():
        _this._exclude_key(key, False)


def is_making_graph() -> bool:
    """Whether ``make_fx`` is tracing on this thread. torch's own test would import the compiler."""
    key = _this._mode_key.PROXY
    return _this._mode_of(key) is not None or _this._early_mode_of(key) is not None


def a_mode_traces() -> bool:
    """Whether a dispatch mode keeps this thread's calls from really running."""
    return is_making_graph() or _this._mode_of(_this._mode_key.FAKE) is not None


def _dynamos_translator() -> object:
    try:
        return _this._translator() if "torch._dynamo" in sys.modules else None
    except AttributeError:  # It has never traced on this thread.
        return None


def graph_may_break() -> bool:
    """Whether Dynamo is tracing on this thread, and a graph break would be no error."""
    if (translator := _dynamos_translator()) is None:
        return False
    current = _member(_member(translator, "output"), "current_tx")
    return not (_member(translator, "one_graph") or _member(current, "error_on_graph_break"))


#: Each is a module, and the path in it of a function that ``wrap`` can replace.
COMPILE_GRAPH = "torch._dynamo.output_graph", "OutputGraph.call_user_compiler"
PREPARE_TO_TRACE = "torch.fx.experimental.proxy_tensor", "wrap_key"
END_FUNCTIONALIZE = "torch._functorch.eager_transforms", "_unwrap_all_tensors_from_functional"


def wrap(place: tuple[str, str], wrapper: Callable[..., object]) -> None:
    """``wrapper`` is given torch's own function, and that function's arguments."""
    *path, name = place[1].split(".")
    owner = functools.reduce(_member, path, sys.modules[place[0]])
    usual = _member(owner, name)
    setattr(owner, name, functools.wraps(usual)(lambda *a, **k: wrapper(usual, *a, **k)))


def is_saved_for_later(output: object) -> bool:
    """Whether Dynamo's graph is exported or precompiled, so that what it returns will not run."""
    return bool(_member(output, "export")) or _member(output, "package") is not None


def is_functionalizing() -> bool:
    key = _this._mode_key.FUNCTIONAL
    return _this._mode_of(key) is not None or _this._early_mode_of(key) is not None


def operator_name(target: object) -> str | None:
    """``namespace::name`` without any overload, if this is an operator of any kind."""
    if isinstance(target, _this.OpOverload):
        target = target.overloadpacket
    if isinstance(target, _this._OpOverloadPacket):
        return str(_member(target, "_qualified_op_name"))
    return f"higher_order::{target.name()}" if isinstance(target, _this._HigherOrder) else None


def symmetric_inputs_of(target: Any) -> list[tuple[int, str]]:
    """The place and name of each argument that an operator reads from a buffer of Inductor's."""
    name = operator_name(target)
    registered = name and getattr(_this._library_entries.find(name), "symm_mem_args", None)
    wanted = (
        ["input"] if name == "symm_mem::one_shot_all_reduce" else registered and registered.get()
    )
    if not wanted:
        return []
    operator = getattr(target, "default", target)
    read = set(wanted) - written_by(operator)
    return [(at, each) for at, each in enumerate(parameters_of(operator)) if each in read]


def is_compilers(variables: dict[str, Any], names: list[str]) -> bool:
    """Whether these globals of a module are where ``torch.compile`` keeps its graphs or code."""
    module = variables.get("__name__")
    is_own = type(module) is str and module.startswith(("torch._dynamo", "torch._inductor"))
    return is_own or any(name.startswith("__compiled_fn") for name in names)


def place_of(name: str) -> tuple[ModuleType, str]:
    """The module of one of the names above, and its attribute there."""
    module, _, attribute = PATHS[name].rpartition(".")
    look_up(PATHS[name])
    return look_up(module), attribute


def in_place_of_inductor(callback: object, backend: str) -> object:
    """One of Dynamo's callbacks with another backend, if it has Inductor, and otherwise the same.

    A stance's ``force_backend`` would also replace the others, and would forget ``fullgraph``.
    """
    chain = [callback]
    while inner := getattr(chain[-1], "_torchdynamo_orig_backend", None):
        chain.append(inner)
    if not (isinstance(callback, _this._Callback) and isinstance(chain[-1], _this._Inductor)):
        return callback
    converter = _member(chain[1], "_clone_with_backend")(_this._backend_named(backend))
    return _this._Callback(converter, _member(callback, "hooks"))


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Has compilers neither drop, merge nor reorder the calls of an operator."""
    _this._register_effect(library, f"{library.ns}::{name}", _this._ordered)


def never_recompute(module: torch.fx.GraphModule, saved: Callable[[object], bool]) -> None:
    """Has a checkpointed part of Dynamo's graph save the results of the operators named."""
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    usual = module.meta.get("_checkpoint_context_fn") or functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
    )

    def contexts() -> tuple[object, object]:
        forward, again = usual()
        policy = _member(forward, "policy_fn")
        forward.policy_fn = lambda context, op, *given, **keywords: (
            CheckpointPolicy.MUST_SAVE if saved(op) else policy(context, op, *given, **keywords)
        )
        return forward, again

    module.meta["_checkpoint_context_fn"] = contexts


def parameters_of(operator: object) -> dict[str, object]:
    """An operator's, in order, with their defaults."""
    return {each.name: each.default_value for each in _member(operator, "_schema").arguments}


def written_by(operator: object) -> set[str]:
    """The parameters that its schema marks as written."""
    parameters = _member(operator, "_schema").arguments
    return {each.name for each in parameters if each.alias_info and each.alias_info.is_write}


def runs_on_the_cpu(operator: Any) -> bool:
    return bool(_this._has_computed_kernel(operator.name(), "CPU"))


def is_composite(operator: Any) -> bool:
    """Whether its kernel for the CPU only calls other operators."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU")
    return [_this._has_kernel(operator.name(), key) for key in keys] == [True, False, False]


def run_on_the_cpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls that kernel itself, past every mode."""
    return operator.redispatch(_this._key_set(_this.DispatchKey.CPU), *args, **kwargs)


def source_rank(work: dist.Work) -> int:
    """In its group, of a receive that has ended. The public method warns that it is deprecated."""
    return int(_member(work, "_source_rank")())


def version_of(tensor: torch.Tensor) -> int:
    return int(_member(tensor, "_version"))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself. Dynamo can trace it."""
    return tensor if tensor._base is None else tensor._base


def is_custom_view(view: torch.Tensor) -> bool:
    """Whether an ``autograd.Function`` returned it, or a view that it was taken from."""
    return bool(_this._creation_of(view) == _this._in_function)


def max_workers_of(pool: object) -> int:
    return int(_member(pool, "_max_workers"))


def variable(name: str) -> tuple[dict[str, object], str]:
    """For one of the names above that torch rebinds: its module's globals, and its key there."""
    module, key = place_of(name)
    return vars(module), sys.intern(key)


def live_process_groups() -> dict[dist.ProcessGroup, object]:
    """The process groups of this rank that have not been destroyed, as the keys of a dict."""
    return _member(_this._c10d, "_world").pg_map  # type: ignore[no-any-return]


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    """``options`` is a ``Backend.Options``."""
    _member(options, "_timeout")
    options._timeout = timeout


def symmetric_workspaces() -> list[torch.Tensor]:
    """The tensors that ``get_symm_mem_workspace`` keeps, one for each group."""
    by_group = _member(_this._symmetric_memory, "_group_name_to_workspace_tensor")
    return [tensor for tensor in by_group.values() if tensor is not None]


def drop_symmetric_workspaces() -> None:
    """torch makes each again when it is next needed."""
    _member(_this._symmetric_memory, "_group_name_to_workspace_tensor").clear()


def wrap_symmetric_get(wrapper: Callable[..., None]) -> None:
    """``wrapper`` is given torch's own ``symm_mem.get`` first. Before torch 2.14 there is none."""
    if usual := getattr(_this._symmetric_memory, "get", None):
        _this._symmetric_memory.get = functools.wraps(usual)(functools.partial(wrapper, usual))


INDUCTOR_WRAPPER = "torch._inductor.codegen.wrapper"


def replace_comm_buffer_line(write: Callable[..., None]) -> None:
    """``write`` is given Inductor's own method, and that method's arguments."""
    line = sys.modules[INDUCTOR_WRAPPER].AllocateLine
    if usual := getattr(line, "_codegen_comm_buffer", None):
        line._codegen_comm_buffer = lambda self, code: write(usual, self, code)


def has_meta_kernel(name: str) -> bool:
    entry = _this._library_entries.find(name)
    return bool(entry.fake_impl.kernel or _this._has_kernel(name, "Meta"))


def backends_being_created() -> dict[str, str]:
    """Inside ``init_process_group`` or ``new_group``: the backend asked for on each device.

    No interface tells a backend about the others in its group: torch has them only in a
    ``BackendConfig`` on the stack. If none is found there, the result is empty.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == dist.BackendConfig.__module__:
            for value in frame.f_locals.values():
                if isinstance(value, dist.BackendConfig):
                    return dict(value.get_device_backend_map())
    return {}
