"""The private names of torch that emulation reads or replaces.

Emulation stands in for a part of torch, so it needs many more than the rest of symmem does. They
are all here, and a release that drops one fails with an error that names the version.
"""

import importlib
import inspect
from typing import Any

import torch

from .._base import compat, devices
from .._base.extension import PACKAGE

_C10D = "torch.distributed.distributed_c10d"
_EVAL_FRAME = "torch._dynamo.eval_frame"
HIGHER_ORDER = "torch._higher_order_ops."
#: The names of the functions that torch compiles to run these two operators.
COND, FLEX_ATTENTION = "_cond_op_wrapper", "_flex_attention_hop_wrapper"
INDUCTOR_UTILS = "torch._inductor.utils"
SYMMETRIC_MEMORY = "torch.distributed._symmetric_memory"
NVSHMEM_FOR_TRITON = f"{SYMMETRIC_MEMORY}._nvshmem_triton"

PATHS = {
    "accelerator": "torch._C._get_accelerator",
    "blas_workspaces": "torch._C._cuda_clearCublasWorkspaces",
    "cuda_array": "torch.Tensor.__cuda_array_interface__",
    "cuda_is_in_bad_fork": "torch.cuda._is_in_bad_fork",
    "cuda_is_started": "torch.cuda._initialized",
    "compiler_back_end": "torch._dynamo.backends.registry.lookup_backend",
    "inductors_code": f"{INDUCTOR_UTILS}.run_and_get_code",
    "compile_kernel": "torch.cuda._compile_kernel",
    "current_node": "torch._C._current_autograd_node",
    "DeviceContext": "torch.utils._device.DeviceContext",
    "device_types": "torch.distributed.ProcessGroup._device_types",
    "exchange_device": "torch.cuda._exchange_device",
    "detect_links": "torch._C._distributed_c10d._detect_dma_connectivity",
    "factories": "torch.utils._device._device_constructors",
    "function_modes": "torch.overrides._get_current_function_mode_stack",
    "gathers_natively": f"{SYMMETRIC_MEMORY}._should_use_fused_all_gather_matmul_native",
    "is_functorch_wrapper": "torch._C._functorch.is_functorch_wrapped_tensor",
    "make_wrapper": "torch.Tensor._make_wrapper_subclass",
    "maybe_exchange_device": "torch.cuda._maybe_exchange_device",
    "nccl_is_built": f"{_C10D}._NCCL_AVAILABLE",
    "NcclBackend": "torch._C._distributed_c10d.ProcessGroupNCCL",
    "new_group": f"{_C10D}._new_process_group_helper",
    "next_node_number": "torch._C._autograd._get_sequence_nr",
    "nvshmem_is_available": "torch._C._distributed_c10d._is_nvshmem_available",
    "parse_to": "torch._C._nn._parse_to",
    "python_kernels": "torch.library._impls",
    "raw_stream": "torch._C._cuda_getCurrentRawStream",
    "real_gpu_count": "torch._C._cuda_getDeviceCount",
    "register_script_builtin": "torch.jit._builtins._register_builtin",
    "script_builtin": "torch.jit._builtins._find_builtin",
    "share_cuda_storage": "torch.UntypedStorage._share_cuda_",
    "sleep": "torch.cuda._sleep",
    "operator_names": "torch._C._dispatch_get_all_op_names",
    "has_kernel": "torch._C._dispatch_has_kernel_for_dispatch_key",
    "key_set": "torch._C.DispatchKeySet",
    "excluding_keys": "torch._C._ExcludeDispatchKeyGuard",
    "without_modes": "torch.utils._python_dispatch._disable_current_modes",
    "forget_trace_rules": "torch._dynamo.trace_rules.clear_lru_cache",
    "make_fake": "torch._subclasses.fake_tensor.FakeTensor.__new__",
    "describe_fake": "torch._dynamo.variables.tensor.TensorVariable.specialize",
    "FrameOutcome": "torch._dynamo.types.ConvertFrameReturn",
    "FrameStrategy": "torch._dynamo.types.FrameExecStrategy",
    "skip_frame": "torch._dynamo.types.FrameAction.SKIP",
    "WholeGraphConverter": "torch._dynamo.convert_frame.ConvertFrameAssert",
    "unwrap_functorch": "torch._C._functorch.get_unwrapped",
}
#: Only a build of torch for CUDA has these.
ONLY_WITH_CUDA = {
    "blas_workspaces",
    "NcclBackend",
    "nvshmem_is_available",
    "raw_stream",
    "real_gpu_count",
}


def find(name: str) -> Any:
    return compat.look_up(PATHS[name])


def place_of(name: str) -> tuple[Any, str]:
    """Returns the module or class that has a declared name, and the name's attribute there."""
    if name not in ONLY_WITH_CUDA:
        find(name)
    owner, _, attribute = PATHS[name].rpartition(".")
    return compat.look_up(owner), attribute


def replace(name: str, value: object) -> None:
    owner, attribute = place_of(name)
    setattr(owner, attribute, value)


def without_autocast() -> Any:
    return find("excluding_keys")(find("key_set")(compat.DispatchKey.AutocastCPU))


def generator_key(generator: torch.Generator) -> int:
    """Identifies a generator, whose Python object may differ once it has been through C++."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def add_private_methods_of_nccl(kind: Any) -> None:
    kind._set_default_timeout = kind.set_timeout
    # NCCL needs these around calls that would block each other. Ours do not block.
    kind._group_start = kind._group_end = lambda _: None


def inductor_would_compile_the_caller() -> bool:
    """The innermost of Dynamo's wrappers decides. One that disables it has no callback."""
    frame = inspect.currentframe()
    while frame:
        is_dynamos = frame.f_globals.get("__name__") == _EVAL_FRAME
        if is_dynamos and frame.f_code.co_name in ("compile_wrapper", "_fn"):
            backend: Any = getattr(frame.f_locals.get("self"), "callback", None)
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend
            return getattr(backend, "compiler_name", None) == "inductor"
        frame = frame.f_back
    return False


def torch_compiles_for_itself() -> bool:
    """Whether torch has called ``torch.compile``, as in ``cond``, and not on the program's word."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return bool(module.startswith("torch.") and module != torch.nn.Module.__module__)


def dense_attention() -> Any:
    """The plain kernel of ``flex_attention``. In its package, the operator hides its module."""
    return importlib.import_module(f"{HIGHER_ORDER}flex_attention").sdpa_dense


def is_in_a_higher_order_operator() -> bool:
    """Whether ``while_loop`` or the like is running, or its backward pass."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(HIGHER_ORDER):
        frame = frame.f_back
    return frame is not None


def needs_a_whole_graph(callback: object) -> bool:
    """Whether Dynamo's callback is one for ``fullgraph=True``."""
    converter = getattr(callback, "_torchdynamo_orig_backend", None)
    return isinstance(converter, find("WholeGraphConverter"))


def guard_of(outcome: Any) -> Any:
    """The test of a frame's variables under which Dynamo's trace holds, if it has made one.

    It keeps the compiled code alive, with which the globals that it reads would go.
    """
    guarded = outcome.guarded_code
    return guarded and (lambda variables: guarded.guard_manager.check(variables))


def run_uncompiled() -> Any:
    """The answer of a callback that has Dynamo leave this call alone, with all of its callees."""
    strategy = find("FrameStrategy")(find("skip_frame"), find("skip_frame"))
    return find("FrameOutcome")(frame_exec_strategy=strategy, apply_to_code=False)


def serve_cuda_too(group: Any, name: str, configuration: str) -> None:
    """Has the group's CPU backend answer for CUDA, and torch know the group by another name."""
    kind = torch.distributed.ProcessGroup.BackendType.CUSTOM
    group._register_backend(torch.device("cuda"), kind, compat.backend_of(group, devices.CPU))
    world: Any = getattr(*compat.place_of("process_groups"))
    world.pg_map[group] = name, world.pg_map[group][1]
    world.pg_backend_config[group] = configuration
