"""A kernel's launch on "CUDA": Triton's own compiler and cache, and the double as its driver.

The double cannot run machine code, but it ends the process if a module that calls NVSHMEM is
launched before NVSHMEM has filled it in, or unloaded while NVSHMEM knows it.
"""

import ctypes
import re
import types
from pathlib import Path

import pytest
import torch

import symmem
from symmem._base import cuda
from tests.backends.nvshmem import rig

pytestmark = pytest.mark.slow


def in_context(name, *arguments):
    context = ctypes.c_void_p()
    rig.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    rig.call("cuCtxPushCurrent_v2", context)
    mode = ctypes.c_int(
        2
    )  # Relaxed, so that it is symmem that refuses a first launch in a capture.
    rig.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    assert rig.call(name, *arguments, returns=ctypes.c_int) == 0
    rig.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    rig.call("cuCtxPopCurrent_v2", None)
    rig.call("cuDevicePrimaryCtxRelease_v2", 0)


def use_the_double_as_tritons_driver():
    import triton
    from triton.backends.compiler import GPUTarget

    def load_binary(name, image, shared, device):
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        in_context("cuModuleLoadData", ctypes.byref(module), image)
        in_context("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        return module.value, function.value, 32, 0, 1024

    def launch(x, y, z, stream, function, *_):
        in_context("cuLaunchKernel", function, x, y, z, 128, 1, 1, 0, stream, None, None)

    driver = types.SimpleNamespace(
        get_current_device=cuda.current_device,
        get_current_stream=rig.current_stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: launch,
        utils=types.SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: in_context("cuModuleUnload", module),
            get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        ),
    )
    triton.runtime.driver.set_active(driver)


def calls():
    return [name for name, *_ in rig.log("init_module", "finalize_module", "finalize")]


def test_a_module_is_initialized_once_for_each_life_of_nvshmem(device_library):
    def body(rank):
        use_the_double_as_tritons_driver()
        from . import portable

        with pytest.raises(symmem.SymmemError, match=r"not running on CUDA.*TRITON_INTERPRET=1"):
            portable.pass_on[(1,)](torch.zeros(4), torch.zeros(4), 4)
        for life in range(2):
            held = [symmem.zeros(4, device="cuda")]

            def launch(held=held):
                portable.pass_on[(1,)](held[0], held[0], 4)

            with pytest.raises(symmem.SymmemError, match="must run once before it is captured"):
                rig.capture(launch)
            launch()
            assert rig.costs(launch) == {
                "launches": 1,
                "host_rounds": 0,
                "device_syncs": 0,
                "nvshmem_calls": 0,
            }
            assert calls() == ["init_module", "finalize_module", "finalize"] * life + [
                "init_module"
            ]
            portable.local_only[(1,)](held[0])  # It has nothing to initialize.

            # The kernel's barrier and that of an allocation share a counter.
            assert rig.costs(lambda: symmem.empty(1, device="cuda"))["device_syncs"] > 0
            replay = rig.capture(launch)
            held.clear()
            symmem.collect()
            assert symmem.memory_stats("cuda").pending_allocations == 1
            del replay
            symmem.finalize()
        portable.pass_on.fn.device_caches.clear()

    rig.run(body, 2, **device_library)


def test_kernels_link_the_bitcode_of_their_devices_architecture(linked_kernels, tmp_path):
    def body(rank):
        use_the_double_as_tritons_driver()
        from symmem._backends.nvshmem import linked_kernels

        from . import portable

        tensor = symmem.zeros(4, device="cuda")
        portable.pass_on[(1,)](tensor, tensor, 4)
        assert linked_kernels.image("symmem_atomic", 90)[0].startswith(b"\x7fELF")

    real = Path(linked_kernels["NVSHMEM_LIB_DIR"], "libnvshmem_device.bc")
    (tmp_path / "libnvshmem_device_sm_90.bc").symlink_to(real)
    for name in ("", "_sm_80", "_sm_100"):
        (tmp_path / f"libnvshmem_device{name}.bc").write_text("It is for another architecture.")
    rig.run(body, 1, NVSHMEM_LIB_DIR=tmp_path)


def test_a_signal_that_adds_over_a_link_without_atomics_stops_the_kernel(device_library):
    """NVSHMEM would use ``atomicAdd_system`` there all the same, and lose signals."""

    def body(rank):
        use_the_double_as_tritons_driver()
        from . import portable

        flag = symmem.zeros(3, dtype=torch.int64, device="cuda")
        if rank == 0:  # It takes seconds to link.
            compiled = portable.signal_twice[(1,)](flag, 10, 0)
            assert b"has no atomics" in compiled.asm["cubin"]
            assert re.findall(r"tt\.assert .*GPU of rank (\d)", compiled.asm["ttir"]) == ["1"] * 2

    rig.run(body, 2, DOUBLE_NO_PEER_ATOMICS=1, **device_library)


def test_a_module_that_nvshmem_refuses_is_not_launched(device_library, tmp_path):
    def body(rank):
        use_the_double_as_tritons_driver()
        from . import portable

        tensor = symmem.zeros(4, device="cuda")
        with pytest.raises(symmem.BackendUnavailableError, match=telltale):
            portable.pass_on[(1,)](tensor, tensor, 4)
        assert rig.call("double_launches") == 0

    for telltale, environment in [  # noqa: B007
        ("must not be newer", {"DOUBLE_MODULE_IS_NEWER": 1, **device_library}),
        ("libnvshmem_device.bc does not exist", {"NVSHMEM_LIB_DIR": tmp_path}),
    ]:
        rig.run(body, 1, **environment)
