"""Other tools work on a fused or adapted model, or stop with the remedy, and leave it whole."""

import contextlib
import copy
import io

import pytest
import torch
import transformers as hf
from harness import families
from harness.pairs import HOWS, assert_same_step, build, pair, traces, was_packed
from torch import nn

import peft_kernels as pk

CLOSE = {"rtol": 1e-4, "atol": 5e-5}
both_calls = pytest.mark.parametrize("how", HOWS)
METHODS = {
    "prefix": pk.Prefix(3, hidden=None),
    "MAM": pk.MAM(3, 4, 2.0, 8),
    "Houlsby": pk.Houlsby(4),
    "prompt": pk.Prompt(2),
}


def made(kind, family):
    if kind in HOWS:
        return build(kind, family).eval()
    if kind == "merged":
        return pk.merge(build("adapt", family)).eval()
    return families.stirred(pk.adapt(families.base(family), METHODS[kind]), 0.2).eval()


def tokens(family, lengths=(9, 4, 6)):
    inputs = families.batch(family, lengths=lengths)
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


@contextlib.contextmanager
def left_whole(model, inputs):
    """A plain model's `forward` leaves transformers' own marks on it, so one call comes first."""
    logits = model(**inputs).logits
    before, packed = traces(model), was_packed(model)
    yield
    assert {path: own for path, own in traces(model).items() if own != before.get(path)} == {}
    torch.testing.assert_close(model(**inputs).logits, logits, rtol=0, atol=0)
    assert was_packed(model) == packed


def by_trace(module, example, folder):
    torch.jit.save(torch.jit.trace(module, tuple(example.values())), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return lambda inputs: loaded(*inputs.values())


def free_shapes(example):
    return {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in example}


def by_export(module, example, folder):
    exported = torch.export.export(module, tuple(example.values()), dynamic_shapes=free_shapes(example)).module()
    return lambda inputs: exported(*inputs.values())


def by_onnx(module, example, folder, **options):
    runtime, file = pytest.importorskip("onnxruntime"), str(folder / "model.onnx")
    torch.onnx.export(module, tuple(example.values()), file, input_names=list(example), **options)
    session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {name: t.numpy() for name, t in inputs.items()})[0])


def by_traced_onnx(module, example, folder):
    axes = {name: {0: "rows", 1: "length"} for name in example}
    return by_onnx(module, example, folder, dynamo=False, dynamic_axes=axes)


def by_exported_onnx(module, example, folder):
    return by_onnx(module, example, folder, dynamo=True, dynamic_shapes=free_shapes(example), verbose=False)


def check_capture(capture, kind, family, folder):
    model, example = made(kind, family), tokens(family)
    with left_whole(model, example):
        captured = capture(Logits(model), example, folder)
    for lengths in ((2, 9, 7), (12, 3, 5, 11, 8), (5, 5)):
        inputs = tokens(family, lengths)
        found, expected = (families.real(logits, inputs) for logits in (captured(inputs), model(**inputs).logits))
        torch.testing.assert_close(found, expected, **CLOSE)


every_kind = pytest.mark.parametrize("kind", [*HOWS, "merged", *METHODS])
either_family = pytest.mark.parametrize("family", ["roberta", "llama"])


@pytest.mark.sample(1)
@every_kind
@either_family
def test_a_saved_trace_runs_on_other_batches(family, kind, tmp_path):
    check_capture(by_trace, kind, family, tmp_path)


@pytest.mark.exhaustive
@every_kind
@either_family
def test_an_exported_program_runs_on_other_batches(family, kind, tmp_path):
    check_capture(by_export, kind, family, tmp_path)


@pytest.mark.sample(1)
@every_kind
@either_family
def test_onnx_from_a_trace_runs_on_other_batches(family, kind, tmp_path):
    check_capture(by_traced_onnx, kind, family, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "kind"), [("roberta", "fuse"), ("roberta", "MAM"), ("llama", "prefix")])
def test_onnx_from_an_exported_program_runs_on_other_batches(family, kind, tmp_path):
    check_capture(by_exported_onnx, kind, family, tmp_path)


def quantised(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)


def quantised_paths(model):
    return [path for path, module in model.named_modules() if isinstance(module, torch.ao.nn.quantized.Linear)]


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["fuse", "adapt"])
@either_family
def test_dynamic_quantisation_works_or_names_a_remedy_that_does(family, kind):
    plain, inputs = families.base(family).eval(), tokens(family, (9, 9))
    model = pk.fuse(copy.deepcopy(plain)) if kind == "fuse" else pk.adapt(copy.deepcopy(plain), pk.LoRA(2))
    try:
        with left_whole(model, inputs), contextlib.suppress(RuntimeError):
            quantised(model)
        found = quantised(model)
    except RuntimeError as error:
        assert "pk.unfuse" in str(error) and "pk.merge" in str(error)
        found = quantised(pk.unfuse(model) if kind == "fuse" else pk.merge(model))
    expected = quantised(plain)
    assert quantised_paths(found) == quantised_paths(expected) != []
    torch.testing.assert_close(found(**inputs).logits, expected(**inputs).logits, **CLOSE)


def test_a_model_that_was_quantised_first_can_be_fused():
    plain, inputs = quantised(families.base("bert").eval()), tokens("bert")
    with torch.no_grad():  # a dynamic layer scales by the range of all its rows, the padded ones too
        torch.testing.assert_close(pk.fuse(copy.deepcopy(plain))(**inputs).logits, plain(**inputs).logits, **CLOSE)


def batched(model):
    results = model.generate_batch(
        [[11, 4, 30], [7, 8, 21, 22, 5, 40], [9]],
        generation_config=hf.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=1),
        continuous_batching_config=hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
        progress_bar=False,
    )
    return [result.generated_tokens for _, result in sorted(results.items())]


@pytest.mark.sample(1)
@both_calls
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_continuous_batching(family, attention, how):
    ours, plain = (model.eval() for model in pair(how, family, attn_implementation=attention))
    expected = batched(plain)
    with left_whole(ours, tokens(family)):
        assert batched(ours) == expected and list(map(len, expected)) == [3, 3, 3]


def test_continuous_batching_keeps_a_bottleneck_adapter():
    model, prompt = made("Houlsby", "llama"), torch.tensor([[11, 4, 30]])
    expected = model.generate(prompt, max_new_tokens=3, eos_token_id=-1)[0, 3:].tolist()
    with left_whole(model, tokens("llama")):
        assert batched(model)[0] == expected


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["prefix", "MAM", "prompt"])
def test_continuous_batching_refuses_to_drop_a_method(kind):
    model = made(kind, "llama")
    with left_whole(model, tokens("llama")), pytest.raises(ValueError, match="call generate"):
        batched(model)


def transcribe(model, sound, **options):
    model.generation_config.alignment_heads, model.generation_config.no_timestamps_token_id = [[0, 1], [1, 3]], 49
    return model.generate(input_features=sound, max_new_tokens=5, **options)


@pytest.mark.sample(1)
@pytest.mark.oldest
@both_calls
def test_whispers_timestamps_are_the_plain_models(how):
    ours, plain = (model.eval() for model in pair(how, "whisper"))
    inputs = families.batch("whisper")
    found, expected = (transcribe(m, inputs["input_features"], return_token_timestamps=True) for m in (ours, plain))
    for name in ("sequences", "token_timestamps"):
        torch.testing.assert_close(found[name], expected[name])
    assert_same_step(ours, plain, inputs)


@pytest.mark.sample(1)
@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["prefix", "MAM"])
def test_whispers_timestamps_keep_a_prefix(kind):
    model, inputs = made(kind, "whisper"), families.batch("whisper")
    logits, expected = model(**inputs).logits, transcribe(model, inputs["input_features"])
    found = transcribe(model, inputs["input_features"], return_token_timestamps=True)
    torch.testing.assert_close(found["sequences"][:, -expected.shape[1] :], expected)
    assert found["token_timestamps"].shape == found["sequences"].shape
    torch.testing.assert_close(*(families.real(t, inputs) for t in (model(**inputs).logits, logits)), **CLOSE)


@pytest.mark.sample(1)
@pytest.mark.oldest
@pytest.mark.on("cpu")
@both_calls
@pytest.mark.parametrize("back", ["as found", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_switch_of_attention_and_back(target, family, back, how):
    (ours, plain), inputs = pair(how, family), families.batch(family, lengths=(9, 9))
    found = ours.config._attn_implementation
    weights = []
    for model in (ours, plain):
        model.set_attn_implementation("eager")
        output = model(**inputs, output_attentions=True)
        weights.append({name: output[name] for name in output if name.endswith("attentions")})
    assert all(weights[1].values())
    torch.testing.assert_close(*weights, **CLOSE)
    ours.set_attn_implementation(found if back == "as found" else back)
    target.launched.clear()
    assert_same_step(ours, plain, families.batch(family))
    assert back == "sdpa" or (was_packed(ours) and families.ran(target, "attention"))
    restored = pk.unfuse(ours) if how == "fuse" else pk.merge(ours)
    assert {attention for *_, attention in traces(restored).values()} == {None, "sdpa"}


@pytest.mark.sample(1)
@pytest.mark.oldest
@pytest.mark.parametrize("family", ["llama", "roberta", "bart"])
@pytest.mark.parametrize("kind", ["prefix", "prompt"])
def test_a_switch_of_attention_drops_no_method(kind, family):
    model, inputs = made(kind, family), families.batch(family)
    expected = families.real_logits(model, inputs)
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        torch.testing.assert_close(families.real_logits(model, inputs), expected, **CLOSE)
