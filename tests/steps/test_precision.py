"""Which multiplier a model's matmuls get on a CPU, and QLoRA there."""

import contextlib
import copy

import pytest
import torch
from harness.families import assert_alike, base, batch, quantised, results, stirred, twins, with_lora
from harness.precision import medium, multipliers
from torch.utils._python_dispatch import TorchDispatchMode

import peft_kernels as pk
from peft_kernels.backends import native, processor, tracing
from peft_kernels.bench.timing import saved_for_backward
from peft_kernels.check.compare import GRADIENT_FACTOR
from peft_kernels.models.layers.dequantise import is_repacked
from peft_kernels.ops import registration

HALF, SETS = torch.bfloat16, native.all_instruction_sets()
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}
on_avx2 = pytest.mark.parametrize("target", [name for name in SETS if name == "avx2"], indirect=True)
ASKING = {
    "weights": contextlib.nullcontext,
    "autocast": lambda: torch.autocast("cpu", HALF),
    "medium": medium,
}


@pytest.fixture(params=["AMD", "Intel"])
def maker(request, monkeypatch):
    """Only on AMD's processors is our matmul wanted when a float32 model is fused."""
    found = {**torch.cpu.get_capabilities(), "cpu_name": request.param}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    processor._described.cache_clear()
    yield
    processor._described.cache_clear()


def gradient_error(found, truth):
    names = [name for name in truth if name != "loss"]
    return sum((found[name].double() - truth[name]).square().sum() for name in names).sqrt()


@on_avx2
@pytest.mark.usefixtures("maker")
@pytest.mark.parametrize("how", ASKING)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5 gated"])
def test_integers_run_where_their_precision_was_asked_for(target, family, how):
    plain, inputs = with_lora(family, base(family).to(HALF if how == "weights" else torch.float32)), batch(family)
    fused, truth = pk.fuse(copy.deepcopy(plain)), results(copy.deepcopy(plain).double(), inputs)
    with ASKING[how](), multipliers() as ran, torch.profiler.profile(record_shapes=True) as profile:
        ours = results(fused, inputs)
    frozen = {tuple(p.shape) for p in plain.parameters() if p.dim() == 2}
    frozen -= {tuple(p.shape) for p in plain.parameters() if p.requires_grad}
    vendors = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert ran["int16"] > 10 and "in int16 blocks on avx2" in str(pk.explain(fused))
    assert not [shapes for shapes in vendors if any(tuple(shape) in frozen for shape in shapes)]
    with torch.autocast("cpu", HALF, enabled=how != "weights"):
        share = gradient_error(ours, truth) / gradient_error(results(plain, inputs), truth)
    # Only "medium" shows the integers' own error. Else most is from rounding to bfloat16, and falls by chance.
    assert share <= (0.25 if how == "medium" else GRADIENT_FACTOR)


@on_avx2
@pytest.mark.parametrize(("channels", "factor"), [(1, 512), (4, 256), (20, 1024), (64, 8192), (110, 1024)])
def test_large_channels_on_small_weights_cost_no_precision(target, channels, factor):
    model = base(**WIDE)
    for layer in model.model.layers:  # which leaves its function as it was
        layer.post_attention_layernorm.weight.data[:channels] *= factor
        for matrix in (layer.mlp.gate_proj, layer.mlp.up_proj):
            matrix.weight.data[:, :channels] /= factor
    plain, inputs = with_lora("llama", model, target_modules=["q_proj", "down_proj"]), batch(lengths=(30, 30))
    with medium():
        truth, ours = results(copy.deepcopy(plain).double(), inputs), results(pk.fuse(copy.deepcopy(plain)), inputs)
    with torch.autocast("cpu", HALF):
        assert gradient_error(ours, truth) <= gradient_error(results(plain, inputs), truth)


@on_avx2
@pytest.mark.usefixtures("maker")
def test_float32_stays_float32_even_after_medium_has_been_traced(target, monkeypatch):
    monkeypatch.setattr(tracing, "REPEATS", 1)
    fused, inputs = pk.fuse(with_lora()), batch()
    before = results(fused, inputs)
    with medium():
        rounded = [results(fused, inputs) for _ in range(2)]
    with multipliers() as ran:
        after = results(fused, inputs)
    assert "int16" not in ran and "int16" not in str(pk.explain(fused))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert 0 < gradient_error(rounded[1], before) == gradient_error(rounded[0], before)


@on_avx2
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("how", ["fuse", "adapt"])
@pytest.mark.parametrize("dora", [False, True])
def test_decoding_stays_in_floats_and_the_prompt_does_not(target, family, how, dora):
    model, ids = base(family).to(HALF), torch.randint(3, 30, (2, 6))
    fused = (
        pk.fuse(with_lora(family, model, use_dora=dora))
        if how == "fuse"
        else pk.adapt(model, pk.LoRA(2, site="all", dora=dora))
    ).eval()
    with torch.no_grad(), multipliers() as prompt:
        cache = fused(input_ids=ids, use_cache=True).past_key_values
    with torch.no_grad(), multipliers() as token:
        fused(input_ids=ids[:, :1], past_key_values=cache)
    assert set(prompt) == {"int16"} and "float32" in token
    assert "int16" not in token


class Dequantisations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "4bit" in func.__name__
        return func(*args, **kwargs or {})


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_qlora_saves_no_weight_and_only_a_gpu_dequantises_one(target, monkeypatch, dtype):
    plain, fused = twins(with_lora("llama", quantised(base(**WIDE), dtype, target.device)), target)
    inputs = batch("llama", target.device, (5, 3))
    assert_alike(results(fused, inputs), results(plain, inputs), 5e-5 if dtype == torch.float32 else 8e-2)
    with saved_for_backward() as saved:
        fused(**inputs)
    assert "whole layers: 2 of 2 fused" in str(pk.explain(fused))
    head = fused.get_output_embeddings().weight.nbytes
    assert max(size for size in saved.values() if size != head) < 64 * 128 * dtype.itemsize  # the smallest weight
    monkeypatch.setattr(registration, "is_plain", lambda tensors: True)
    with Dequantisations() as mode, multipliers() as ran:
        results(fused, inputs)
    matmuls = 2 * 2 * 7 - 3  # the first layer's input wants no gradient
    assert (mode.count, ran.get("4-bit", 0)) == ((0, matmuls) if target.backend == "cpu" else (matmuls, 0))


@pytest.mark.on(*native.instruction_sets())
@pytest.mark.parametrize("how", ["fuse", "adapt"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_any_4_bit_model_trains_and_decodes_without_bitsandbytes_kernels(target, monkeypatch, family, how):
    bnb, model = pytest.importorskip("bitsandbytes"), quantised(base(family), torch.float32, double=True)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    model = pk.fuse(with_lora(family, model)) if how == "fuse" else stirred(pk.adapt(model, pk.LoRA(2, site="all")))
    inputs, options = batch(family, lengths=(6, 6)), {"max_new_tokens": 3, "do_sample": False}

    def both():
        found = results(model.train(), inputs)
        return found, model.eval().generate(input_ids=inputs["input_ids"], **options)

    with pk.use_backend("reference"):
        expected, tokens = both()
    monkeypatch.setattr(bnb, "matmul_4bit", None)
    monkeypatch.setattr(bnb.functional, "dequantize_4bit", None)
    found, ours = both()
    assert_alike(found, expected)
    assert torch.equal(ours, tokens) and "of them on 4-bit weights" in str(pk.explain(model))


@pytest.mark.on("cpu")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.may_launch_nothing
def test_evaluating_leaves_the_4_bit_weights_as_they_were(target, backend):
    model = with_lora("llama", quantised(base(**WIDE), HALF, double=True))
    before, kinds = copy.deepcopy(model.state_dict()), [type(module) for module in model.modules()]
    with torch.no_grad(), pk.use_backend(backend):
        pk.fuse(model).eval()(**batch(lengths=(5, 5)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [type(module) for module in pk.unfuse(model).modules()] == kinds


@pytest.mark.on("cpu")
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.may_launch_nothing
def test_qlora_after_bitsandbytes_has_repacked_its_weights_for_decoding(target, double):
    model, inputs = with_lora("llama", quantised(base(**WIDE), HALF, double=double)), batch(lengths=(40, 40))
    expected = results(model, inputs)
    with torch.no_grad():
        model.eval()(**batch(lengths=(5, 5)))
    if not any(is_repacked(module) for module in model.modules() if type(module).__name__ == "Linear4bit"):
        pytest.skip("bitsandbytes repacks only on a CPU with AVX-512's bfloat16 instructions")
    assert_alike(results(pk.fuse(model).train(), inputs), expected, 8e-2)
    assert target.launched


@pytest.mark.on("cpu")
def test_a_compiled_4_bit_layer_is_one_graph_on_our_matmul(target):
    fused = pk.fuse(quantised(base(**WIDE), torch.float32, double=True))
    layer, x = fused.model.layers[0].mlp.up_proj, target.randn(3, 5, 128)
    with multipliers() as ran:
        found = [
            (y := run(x), *torch.autograd.grad(y.square().sum(), x))
            for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True))
        ]
    assert ran["4-bit"] == 4
    torch.testing.assert_close(*found, rtol=0, atol=0)
