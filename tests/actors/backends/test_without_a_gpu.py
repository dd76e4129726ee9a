"""What can be shown of the code for a GPU without one."""

import pytest
import torch

from actors import backends
from actors import operations as op
from tests.support.chains import (
    FOR_IMAGES,
    are_equal,
    drawing,
    on_a_fake_card,
    patches,
    plan_of,
    rows_of,
    small_files,
    small_volumes,
)

ANYTHING = drawing(FOR_IMAGES.values(), length=5)


def test_no_kernel_mixes_devices_or_waits(data):
    for plan in (plan_of(small_files(data)[:12], ANYTHING), plan_of(small_volumes(), patches)):
        assert all(piece.arrays.is_cuda for piece in on_a_fake_card(plan))


@pytest.fixture
def fused():
    pytest.importorskip("triton")
    from actors.backends.torch import fused

    return fused


def fusable(data):
    kinds = op.ResizeTo, op.Blur, op.Hue, op.HsvSaturation, op.Contrast, op.Saturation, op.Deform
    images = plan_of(small_files(data)[:8], drawing([FOR_IMAGES[kind] for kind in kinds], 3))
    return images, plan_of(small_volumes()[:3], patches)


def fuses_exactly(plan, device):
    return are_equal(
        *(rows_of(backends.create("torch", device, fuses=f), plan) for f in (True, False))
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_cuda_triton_kernels_give_the_bits_of_the_torch_ones(data, fused):
    assert all(fuses_exactly(plan, "cuda:0") for plan in fusable(data))


def test_interpreted_triton_kernels_give_the_bits_of_the_torch_ones(data, fused, monkeypatch):
    from triton.runtime import JITFunction, interpreter

    for name, kernel in vars(fused).items():
        if isinstance(kernel, JITFunction):
            monkeypatch.setattr(fused, name, interpreter.InterpretedFunction(kernel.fn))
    monkeypatch.setattr(fused, "BLOCK", 8192)  # the interpreter is slow for each block
    assert all(fuses_exactly(plan, "cpu") for plan in fusable(data))


@pytest.mark.parametrize(
    ("name", "pointers"),
    [
        ("weigh_kernel", "u8 i64 i64 fp32 fp32"),
        ("weigh_kernel", "fp32 i64 i64 fp32 u8"),
        ("blend_kernel", "u8 fp32"),
        ("hsv_kernel", "u8 fp32"),
    ],
)
def test_triton_kernels_compile_for_an_h100(fused, name, pointers):
    import triton
    from triton.backends.compiler import GPUTarget

    kernel, types = getattr(fused, name), [f"*{kind}" for kind in pointers.split()]
    signature = dict.fromkeys(kernel.arg_names, "i32") | {"block": "constexpr"}
    signature |= dict(zip(kernel.arg_names, types, strict=False))
    source = triton.compiler.ASTSource(kernel, signature, {"block": fused.BLOCK})
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), fused.OPTIONS)
    assert compiled.asm["cubin"] and "fma.rn.f32" not in compiled.asm["ptx"]


@pytest.mark.parametrize("regions", [True, False])
def test_every_graph_of_dali_can_be_made_for_a_gpu(data, monkeypatch, regions):
    pytest.importorskip("nvidia.dali")
    from actors.backends.dali import decoder, graphs, kernels

    build, made = graphs.build, {}

    def also_for_a_gpu(graph, settings, names, gpu, threads):
        is_decoder = graph is decoder.decoding

        def noted(*settings, **inputs):
            made[graph if is_decoder else settings[0]] = output = graph(*settings, **inputs)
            return output

        # DALI checks each operator's device and arguments here, and needs a driver only to run.
        build(noted, (True,) if is_decoder else settings, names, 0, threads)
        return build(graph, settings, names, gpu, threads)

    monkeypatch.setattr(graphs, "build", also_for_a_gpu)
    backends.create("dali", "cpu", regions=regions).run(plan_of(small_files(data), ANYTHING))
    assert [output.device for output in made.values()] == ["gpu"] * (1 + len(kernels.KERNELS))
