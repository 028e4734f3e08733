"""Tensors, modules and the card, in one process."""

import copy
import gc
import io
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

GPU, OTHER, CPU = torch.device("cuda:0"), torch.device("cuda:1"), torch.device("cpu")


def _mixing():
    return pytest.raises(RuntimeError, match="Expected all tensors to be on the same device")


def _refused(what):
    return pytest.raises(RuntimeError, match=f"symmem emulate cannot emulate .*{what}")


def tensors_report_their_device():
    t = torch.arange(4.0, device="cuda:1")
    assert (t.device, t.is_cuda, t.is_cpu, t.get_device()) == (OTHER, True, False, 1)
    assert t.untyped_storage().device == OTHER
    assert repr(t) == "tensor([0., 1., 2., 3.], device='cuda:1')"
    assert t.type() == "torch.cuda.FloatTensor"
    assert isinstance(t, torch.cuda.FloatTensor)
    assert type(t) is torch.Tensor
    host = torch.arange(4.0)
    assert (host.device, host.is_cuda, host.get_device()) == (CPU, False, -1)
    assert repr(host) == "tensor([0., 1., 2., 3.])"


def results_are_where_their_operands_are():
    t = torch.ones(2, 2, device=1)
    results = [t[0], t.T, t.data, t @ t, t.sum(), t.half(), t * torch.tensor(2.0), *t.sort()]
    results += [t[[0]], t[torch.tensor([0])], t.new_zeros(1), t.new_tensor([1]), t.new(2)]
    results += [torch.zeros_like(t), F.one_hot(t.long()), torch.cat([t, t]), t.to_sparse()]
    results += [t.to_sparse().to_dense(), torch.vmap(lambda row: row.to(row.device) + 1)(t)]
    results += [torch.as_tensor(t), torch.tensor([1], device=t.device), nn.Parameter(t)]
    results += [torch.ones(1).type_as(t), torch.ops.aten.ones([1], device=OTHER)]
    results += [torch.nested.nested_tensor([t, t], device=OTHER)]
    with torch.inference_mode():
        results += [F.linear(t, t), t.to(torch.int32), torch.ones(1).to(t)]
    assert [each.device for each in results] == [OTHER] * len(results)
    assert torch.zeros_like(t, device="cpu").device == t.new_ones(1, device="cpu").device == CPU


def the_current_and_default_devices_apply():
    with torch.cuda.device(1):
        assert torch.empty(1, device="cuda").device == torch.ones(1).cuda().device == OTHER
    with torch.device("cuda:1"):
        assert nn.Linear(1, 1).weight.device == torch.tensor([1]).device == OTHER
        assert torch.ones(1).cpu().device == torch.ones(1, device="cpu").device == CPU
    torch.set_default_device("cuda")
    try:
        assert torch.randn(1).device == torch.get_default_device() == GPU
    finally:
        torch.set_default_device(None)
    assert torch.device(1) == OTHER
    assert isinstance(OTHER, torch.device)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.empty(1, device="cuda:4")


def mixing_devices_raises():
    t, host = torch.ones(2, device="cuda"), torch.ones(2)
    for fault in (
        lambda: t + host,
        lambda: t + t.to(1),
        lambda: t + torch.from_numpy(np.ones(2, np.float32)),
        lambda: torch.cat([t, host]),
        lambda: host[t.long()],
        lambda: torch.add(t, t, out=host),
        lambda: torch.tensor(1.0).add_(t.sum()),
        lambda: nn.Linear(2, 2).cuda()(host),
        lambda: torch._foreach_add([t, host], [t, t]),
    ):
        with _mixing():
            fault()
    assert [each.device for each in torch._foreach_add([t, host], [t, host])] == [GPU, CPU]
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        t.numpy()


def legacy_constructors_make_tensors_on_the_host():
    class Subclass(torch.Tensor):
        pass

    t = torch.ones(2, device="cuda")
    for host in (
        torch.Tensor([1, 2]),
        torch.Tensor(2),
        torch.Tensor(np.ones(2, np.float32)),
        torch.FloatTensor([1, 2]),
        torch.LongTensor(2).float(),
        Subclass([1, 2]),
        nn.Parameter(torch.Tensor(2)).data,
        torch.normal(0.0, 1.0, (2,)),
    ):
        for fault in (torch.add, torch.Tensor.add_):
            with _mixing():
                fault(host, t)
        assert (host.device, (host.cuda() + t).device) == (CPU, GPU)
    made = [torch.Tensor(t), torch.cuda.FloatTensor([1]), torch.normal(t, 1.0)]
    assert [each.device for each in made] == [GPU] * 3
    assert [isinstance(each, torch.FloatTensor) for each in (t.cpu(), t)] == [True, False]
    assert t.type(torch.LongTensor).type() == "torch.LongTensor"
    with pytest.warns(UserWarning, match="deprecated"):
        torch.set_default_tensor_type(torch.FloatTensor)
    with _refused("default tensor type"):
        torch.set_default_tensor_type("torch.cuda.FloatTensor")


def products_may_have_a_wider_result():
    a, wide = torch.tensor([[256, 1]], dtype=torch.bfloat16, device="cuda"), torch.float32
    b, out = torch.ones_like(a).T, torch.empty(1, 1, device="cuda")
    torch.mm(a, b, wide, out=out)
    results = [out, torch.mm(a, b, out_dtype=wide), torch.bmm(a[None], b[None], wide)]
    results += [torch.addmm(out, a, b, wide, beta=2), torch.baddbmm(b[0], a[None], b[None], wide)]
    assert [each.item() for each in results] == [257, 257, 257, 771, 258]
    assert {(each.dtype, each.device) for each in results} == {(wide, GPU)}
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.mm(a, b, torch.float64)
    with pytest.raises(NotImplementedError):
        torch.mm(a.cpu(), b.cpu(), wide)


def integers_have_a_histogram():
    counts = torch.histc(torch.tensor([1, 2, 2], device=GPU), bins=4, min=0, max=3)
    assert (counts.tolist(), counts.dtype, counts.device) == ([0, 1, 2, 0], torch.int64, GPU)


def moves_copy_exactly_when_they_would():
    host = torch.zeros(2)
    t = host.cuda()
    assert all(each is t for each in (t.cuda(), t.to("cuda"), t.to(0), t.to(t), t.to(GPU, t.dtype)))
    assert all(each is host for each in (host.cpu(), host.to("cpu"), torch.as_tensor(host)))
    copies = [t.cpu(), t.to("cpu"), t.to(host), t.to(1), t.to(t, copy=True), host.to(device=GPU)]
    copies += [torch.as_tensor(t, device="cpu"), torch.as_tensor(host, device="cuda")]
    assert [each.get_device() for each in copies] == [-1, -1, -1, 1, 0, 0, -1, 0]
    for each in copies:
        each.add_(1)
    assert t.add_(2).tolist() == [2, 2]
    assert host.tolist() == [0, 0]
    assert torch.Tensor(2).copy_(t).device == host.copy_(t).device == CPU
    unplaced = torch.Tensor(2)
    unplaced[:] = t
    assert unplaced.device == CPU
    assert t.copy_(host).device == GPU
    sparse = torch.sparse_coo_tensor([[0, 1]], host, device=GPU, check_invariants=True)
    assert (sparse.device, host.device) == (GPU, CPU)


def gradients_are_where_their_tensors_are():
    seen = []

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, used, unused):
            seen.extend([used.device, unused.device])
            return used * 2 + torch.zeros(3, device=unused.device)

    host = torch.ones(3, requires_grad=True)
    t = torch.tensor([1.0, 2, 3], device="cuda:1", requires_grad=True)
    (Twice.apply(host.to(1))[0][1:] * t[:2].floor()).sum().cpu().backward()
    assert seen == [OTHER, OTHER]
    assert (host.grad.device, t.grad.device) == (CPU, OTHER)
    assert host.grad.tolist() == [0, 2, 4]
    scale = torch.tensor(2.0, requires_grad=True)
    (t * scale).sum().backward()
    assert (scale.grad.device, scale.grad.item()) == (CPU, 6)


def saving_and_copying_keep_the_device():
    t, file = torch.arange(3, device="cuda:1"), io.BytesIO()
    torch.save({"t": t, "view": t[1:], "host": t.cpu()}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert [each.device for each in loaded.values()] == [OTHER, OTHER, CPU]
    assert loaded["view"].data_ptr() == loaded["t"][1:].data_ptr()
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")["t"].device == CPU
    for each in (pickle.loads(pickle.dumps(t)), copy.deepcopy(t)):
        assert each.device == OTHER
        assert torch.equal(each, t)
    assert pickle.loads(pickle.dumps(OTHER)) == OTHER


def other_threads_have_gpus_too():
    def work():
        return torch.cuda.current_device(), (torch.ones(1, device="cuda:1") + 1).device

    with torch.cuda.device(2), ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (0, OTHER)
        with _mixing():
            pool.submit(lambda: torch.ones(2).cuda() + torch.ones(2)).result()
    future = torch.futures.Future(devices=[GPU])
    chained = future.then(lambda _: work())
    threading.Thread(target=future.set_result, args=[None]).start()
    assert chained.wait() == (0, OTHER)


def each_gpu_has_a_generator():
    torch.manual_seed(1)
    host, first, second = torch.rand(3), torch.rand(3, device=GPU), torch.rand(3, device=GPU)
    torch.manual_seed(1)
    with torch.random.fork_rng([0]):
        assert torch.equal(torch.rand(3, device=GPU), first)
    assert torch.equal(torch.rand(3, device=GPU), first)
    assert torch.equal(torch.rand(3), host)
    assert not torch.equal(first, second)
    own = torch.Generator("cuda").manual_seed(1)
    assert (own.device.type, isinstance(own, torch.Generator)) == ("cuda", True)
    assert torch.equal(torch.rand(3, device=GPU, generator=own), first)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(3, device=GPU, generator=torch.Generator())


def autocast_follows_the_rules_for_cuda():
    t, host = torch.ones(2, 2, device=GPU, requires_grad=True), torch.ones(2, 2)
    with torch.autocast("cuda"):
        product = F.linear(t, t)
        assert (product.dtype, product.device) == (torch.float16, GPU)
        assert product.softmax(0).dtype == product.exp().dtype == torch.float32
        assert torch.addcmul(product, t, t).dtype == product.sum().dtype == torch.float32
        assert (host @ host).dtype == torch.float32
        assert (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")) == (
            True,
            False,
        )
        with torch.autocast("cuda", enabled=False):
            assert (t @ t).dtype == torch.float32
    with torch.autocast("cpu"):
        assert ((host @ host).dtype, (t @ t).dtype) == (torch.bfloat16, torch.float32)
    assert (t @ t).dtype == torch.float32
    product.sum().backward()
    assert (t.grad.dtype, t.grad.device) == (torch.float32, GPU)


def memory_can_be_pinned_and_is_counted():
    assert torch.empty(1, pin_memory=True).is_pinned()
    assert torch.ones(2).pin_memory()[1:].is_pinned()
    assert not torch.ones(2).is_pinned()
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 1), batch_size=2, pin_memory=True)
    assert batch.is_pinned()
    with pytest.raises(RuntimeError, match="cannot pin"):
        torch.ones(2).cuda().pin_memory()
    t = torch.empty(256, device=3)
    assert torch.cuda.memory_allocated(3) == torch.accelerator.memory_allocated(3) == 1024
    del t
    assert (torch.cuda.memory_allocated(3), torch.cuda.max_memory_allocated(3)) == (0, 1024)


def optimizers_agree_with_the_cpu():
    def train(device, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        scaler = torch.amp.GradScaler(enabled=device != "cpu")
        tokens = torch.arange(4, device=device)
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(tokens), tokens)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return model[2].weight

    for options in ({}, {"foreach": False}, {"fused": True}):
        trained = train(1, **options)
        assert trained.device == OTHER
        torch.testing.assert_close(trained.cpu(), train("cpu"))


def larger_layers_run():
    x = torch.randn(3, 2, 4, device=GPU, requires_grad=True)
    layer = nn.TransformerEncoderLayer(4, 2, 4).cuda()
    y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    y = nn.BatchNorm1d(2).cuda()(nn.LSTM(4, 4).cuda()(y)[0])
    F.scaled_dot_product_attention(y, y, y, is_causal=True).sum().backward()
    assert {each.grad.device for each in (x, *layer.parameters())} == {GPU}


def the_card_is_an_h100():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 4
    assert torch.cuda.get_device_capability() == (9, 0)
    assert "H100" in torch.cuda.get_device_name(3)
    assert torch.cuda.get_device_properties(GPU).multi_processor_count == 132
    assert torch.accelerator.current_accelerator(check_available=True) == torch.device("cuda")
    assert torch.get_device_module() is torch.cuda
    with torch.accelerator.device_index(2):
        assert torch.cuda.current_device() == torch.accelerator.current_device_index() == 2
    assert torch.utils._triton.has_triton()
    assert torch.distributed.is_nccl_available()


def the_gpus_have_no_more_memory_than_the_machine():
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.get_device_properties(0).total_memory
    assert total * 4 <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def running_out_of_memory_raises_torchs_error():
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.* cuda:1"):
        torch.empty(2**60, dtype=torch.uint8, device=OTHER)
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert not isinstance(caught.value, torch.OutOfMemoryError)


def matrix_products_take_no_integers():
    host = torch.ones(2, 2, dtype=torch.int64)
    for product in (
        lambda t: t @ t,
        lambda t: t @ t[0],
        lambda t: t[0] @ t[0],
        lambda t: t[None].bmm(t[None]),
        lambda t: t.clone().addmm_(t, t),
        torch.inference_mode()(lambda t: t @ t),
    ):
        assert product(host.float().cuda()).tolist() == product(host).tolist()
        with pytest.raises(RuntimeError, match=r"not implemented for torch\.int64"):
            product(host.cuda())


def an_alias_stays_on_its_device():
    t = torch.ones(2, device=GPU)
    assert torch.asarray(t, device=GPU, copy=False).data_ptr() == t.data_ptr()
    for data, device in [(t, CPU), (t, OTHER), (t.cpu(), GPU), (np.ones(2), GPU)]:
        assert torch.asarray(data, device=device).device == device
        with pytest.raises(ValueError, match=f"can't alias tensor from device .* to '{device}'"):
            torch.asarray(data, device=device, copy=False)


def streams_are_current_within_their_contexts():
    default, side = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    for context in (side, torch.cuda.stream(side)):
        with context:
            assert torch.cuda.current_stream() == torch.accelerator.current_stream() == side
        assert torch.cuda.current_stream() == default == torch.cuda.default_stream() != side
    assert isinstance(side, torch.Stream)
    assert torch.Stream(device=OTHER).device == OTHER
    assert side.record_event(torch.Event()).query()


def operators_that_are_only_for_cuda_run():
    @torch.library.custom_op("emulated::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor, *, device: torch.device) -> torch.Tensor:
        assert (x + 1).is_cuda
        return x + x * torch.ones(2, device=device)

    twice.register_autograd(lambda _, grad: grad * 2)
    t = torch.ones(2, device=GPU, requires_grad=True)
    twice(t, device=GPU).sum().backward()
    assert (t.grad.tolist(), twice(t, device=GPU).device) == ([2, 2], GPU)
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        twice(torch.ones(2), device=CPU)
    with _mixing():
        twice(t, device=CPU)


def autograd_kernels_that_are_only_for_cuda_run():
    library = torch.library.Library("emulated", "FRAGMENT")
    library.define("thrice(Tensor x) -> Tensor")
    library.impl("thrice", lambda x: x * 3, "AutogradCUDA")
    t = torch.ones(1, device=GPU, requires_grad=True)
    torch.ops.emulated.thrice(t).backward()
    assert t.grad.item() == 3


def compiled_functions_run_uncompiled():
    with pytest.warns(UserWarning, match="torch.compile runs its functions uncompiled"):
        compiled = torch.compile(lambda x: x.sin() + 1)
    result = compiled(torch.zeros(2, device=GPU))
    assert (result.device, result.tolist()) == (GPU, [1, 1])
    for backend in ("eager", "aot_eager"):
        assert torch.compile(torch.neg, backend=backend)(result).tolist() == [-1, -1]
    with _refused("back end <lambda>"):
        torch.compile(torch.neg, backend=lambda graph, inputs: graph)


def a_whole_graph_runs_and_is_traced_only_once():
    from torch._dynamo.utils import counters

    t, module = torch.ones(2, device=GPU), torch.nn.Linear(2, 2, device=GPU)
    expected = module(t)
    layer = torch.compile(module, fullgraph=True)
    whole = torch.compile(lambda x: module(x.cuda()) + torch.zeros(2, device=GPU), fullgraph=True)
    graphs = counters["stats"]["unique_graphs"]
    for each in (layer, whole) * 3:
        torch.testing.assert_close(result := each(t), expected)
        result.sum().backward()
    assert counters["stats"]["unique_graphs"] == graphs + 2
    assert module.bias.grad.tolist() == [6, 6]


def a_graph_break_is_found_unless_the_compiler_is_switched_off():
    @torch.compile(fullgraph=True)
    def whole(x, branches):
        return -x if branches and x.is_cuda and x.sum() < 0 else x + 0

    t = torch.ones(1, device=GPU)
    assert whole(t, False).item() == 1
    with _refused("fullgraph=True of whole.*TORCH_COMPILE_DISABLE=1.*Data-dependent"):
        whole(t, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_COMPILE_DISABLE", "1")
        assert whole(t, True).item() == 1


def asking_for_a_device_keeps_no_variable_alive():
    def ask():
        t = torch.ones(1, device=GPU)
        assert t.is_cuda
        return weakref.ref(t)

    gc.disable()
    try:
        assert ask()() is None
    finally:
        gc.enable()


def a_tensor_lists_its_attributes_but_has_no_cuda_array():
    for t in (torch.ones(1), torch.ones(1, device=GPU)):
        assert "shape" in dir(t)
        assert not hasattr(t, "__cuda_array_interface__")


def what_torch_compiles_whole_for_itself_runs():
    from torch.nn.attention.flex_attention import flex_attention

    t = torch.ones(2, device=GPU, requires_grad=True)
    chosen = torch.cond(t.sum() > 0, lambda x: x * t * 2, lambda x: x * 3, (t,))
    assert (chosen.device, chosen.tolist()) == (GPU, [2, 2])
    chosen.sum().backward()
    assert (t.grad.device, t.grad.tolist()) == (GPU, [4, 4])
    q, k, v = torch.randn(3, 1, 2, 8, 16, device=GPU, requires_grad=True)
    bias = torch.randn(8, 8, device=GPU, requires_grad=True)
    ours = torch.compile(flex_attention)(q, k, v, lambda score, _b, _h, i, j: score + bias[i, j])
    usual = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each.sum(), (q, bias))) for each in (ours, usual))
    )

    def count():
        return torch.while_loop(lambda x: x.sum() < 5, lambda x: (x + 1,), (t.detach(),))

    assert torch.no_grad()(count)()[0].tolist() == [3, 3]
    with _refused("the gradients of while_loop"):
        count()


def no_stance_starts_the_compiler():
    from torch._inductor.utils import run_and_get_triton_code

    compiled, t = torch.compile(lambda x: x + 2), torch.zeros(1, device=GPU)
    torch.compiler.set_stance("default")
    assert compiled(t).item() == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(t).item() == 2
    with _refused("back end <lambda>"):
        torch.compiler.set_stance(force_backend=lambda graph, inputs: graph)
    with _refused("code that Inductor writes"):
        run_and_get_triton_code(compiled, t)


def what_cannot_be_emulated_says_so():
    from torch.utils import cpp_extension

    t, activities = torch.ones(2, 2, device=GPU), torch.profiler.ProfilerActivity
    for what, fault in [
        ("CUDAGraph", torch.cuda.CUDAGraph),
        ("utilization", torch.cuda.utilization),
        ("memory_snapshot", torch.cuda.memory.memory_snapshot),
        ("elapsed_time", lambda: torch.cuda.Event().elapsed_time(torch.cuda.Event())),
        ("GPU time", lambda: torch.profiler.profile(activities=[activities.CUDA])),
        ("extension fast", lambda: cpp_extension.load_inline("fast", "", cuda_sources="//")),
        ("aten::_fused_dropout", lambda: torch._fused_dropout(t, 0.5)),
        ("not implemented for 'Half'", lambda: torch.cdist(t.half(), t.half())),
        ("another library", lambda: np.from_dlpack(t)),
    ]:
        with _refused(what):
            fault()
    with torch.profiler.profile(activities=[activities.CPU]) as profile:
        t @ t
    assert "aten::mm" in [each.name for each in profile.events()]
