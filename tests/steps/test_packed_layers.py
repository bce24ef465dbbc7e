"""Packed layers on a GPU: varlen flash attention, filler rows, and launches that depend on the bucket alone."""

import collections
import contextlib
import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from harness import prompts
from harness.families import FAMILIES, assert_same_results, base, batch, results, stirred, twins, with_lora
from harness.judge import assert_passes, name_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import peft_kernels as pk
from peft_kernels.backends import handles, trust
from peft_kernels.bench import dry_run, gpu_cases, gpu_steps, launches, varlen_on_cpu
from peft_kernels.bench.stub_driver import stub_driver
from peft_kernels.check.compare import GRADIENT_FACTOR
from peft_kernels.check.model import in_plain_layers
from peft_kernels.check.problems import Attention
from peft_kernels.models.batch import packing, plan
from peft_kernels.models.layers import attention
from peft_kernels.ops.prefix_attention import planned, shared_keys, varlen

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
HALF, FLASH = torch.bfloat16, "_flash_attention_forward.default"
MAM = pk.MAM(3, 4, 2.0, 8)


def report(model):
    return "\n".join(pk.explain(model).last_call)


@pytest.fixture
def filler(target, monkeypatch):
    """A GPU's packing, with buckets so coarse that a tiny batch has filler."""
    monkeypatch.setattr(packing, "GPUS", (target.device.type,))
    monkeypatch.setattr(packing, "FILLER_BITS", 1)
    monkeypatch.setattr(plan, "LEAST_PADDING", 0)
    return target


@pytest.fixture
def gpu_path(filler):
    with contextlib.nullcontext() if filler.name == "gpu" else dry_run.as_on_a_gpu(), pk.use_backend("auto"):
        yield filler


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(varlen, "attend", lambda call, n, own=varlen.attend: calls.append(call) or own(call, n))
    return calls


def test_filler_is_a_few_percent_and_nearby_counts_share_a_bucket():
    for rows, length in ((32, 54), (16, 512), (1024, 54), (1, 4096)):
        found = {count: packing.bucket(count, rows, length) for count in range(rows, rows * length)}
        assert all(count <= size <= count * 33 / 32 and size < rows * length for count, (size, _) in found.items())
        assert all(max(size - count, length) <= longest for count, (size, longest) in found.items())
        assert len(set(found.values())) == len({size for size, _ in found.values()}) < len(found) / 8


@pytest.mark.on("cpu", "gpu")
@pytest.mark.sample(6)
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("vit", "whisper")])
def test_filler_adds_nothing_to_any_methods_gradient(filler, family):
    by_task = FAMILIES[family][1] == "CAUSAL_LM"
    methods = [MAM, pk.LoRA(2), pk.Pfeiffer(4), pk.MultiHeadAdapter(3), pk.BitFit(), pk.Prompt(2)]
    methods += [pk.HyperGrid("L2", 4, 6, tasks=2 if by_task else None)]
    padded = stirred(pk.adapt(base(family), *methods, unpad=False)).to(filler.device)
    packed, inputs = pk.fuse(copy.deepcopy(padded), unpad=True), batch(family, filler.device)
    inputs |= {"task_ids": torch.tensor([1, 0, 1], device=filler.device)} if by_task else {}
    if FAMILIES[family][1] == "SEQ_2_SEQ_LM":
        inputs["labels"][1, 2:] = inputs["labels"][2, 5:] = -100
    assert_same_results(packed, padded, inputs)
    assert "19 of 27 positions ran packed, with 5 of filler" in report(packed)


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("family", ["roberta", "gemma3_text", "t5"])
def test_filler_under_peft_and_checkpointing(filler, family):
    (plain, fused), inputs = twins(with_lora(family), filler), batch(family, filler.device)
    assert_same_results(fused, plain, inputs)
    fused.gradient_checkpointing_enable({"use_reentrant": family == "t5"})
    assert_same_results(fused, plain, inputs, batch(family, filler.device, (5, 9, 3)))
    assert "of filler" in report(fused)


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize(
    ("family", "left", "packs"), [("llama", False, False), ("llama", True, True), ("bart", False, False)]
)
def test_a_batch_with_little_padding_is_not_packed_and_still_has_zeros_there(target, monkeypatch, family, left, packs):
    monkeypatch.setattr(packing, "GPUS", (target.device.type,))
    (plain, fused), inputs = twins(with_lora(family), target), batch(family, target.device, (9, 8, 9), left)
    if family == "llama":
        inputs["labels"][inputs["attention_mask"].cumsum(1) == 1] = -100
    assert_same_results(fused, plain, inputs)
    assert ("26 of 27 positions ran packed" if packs else "only 1 of 27 positions are padding") in report(fused)
    output = fused(**inputs)
    states = output.logits if family == "llama" else output.encoder_last_hidden_state
    assert torch.equal(states.any(-1), inputs["attention_mask"].bool())
    with pytest.raises(RuntimeError, match="a loss reads positions that are padding"):
        states.sum().backward()
        fused(**inputs)


def gradient(model, inputs):
    return torch.cat([t.flatten().double() for t in results(model, inputs).values() if t is not None])


@pytest.mark.on("gpu", "interpreter")
@pytest.mark.parametrize(
    ("family", "method", "calls"),
    [("llama", None, 2), ("roberta", None, 2), ("mistral", MAM, 2), ("roberta", MAM, 1), ("bart", pk.LoRA(2), 6)],
)
def test_packed_rows_go_to_varlen_flash_attention(gpu_path, flash_calls, family, method, calls):
    """With a prefix, first tokens are left to our kernel."""
    model = with_lora(family) if method is None else stirred(pk.adapt(base(family), method))
    model, inputs = model.to(gpu_path.device, HALF), batch(family, gpu_path.device)
    if family == "bart":
        inputs["labels"][1, 2:] = inputs["labels"][2, 5:] = -100
    plain = in_plain_layers(copy.deepcopy(model))
    with pk.use_backend("reference"):
        theirs, exact = gradient(plain, inputs), gradient(plain.float(), inputs)
    ours = gradient(pk.fuse(model), inputs)
    assert (ours - exact).norm() <= GRADIENT_FACTOR * (theirs - exact).norm()
    assert len(flash_calls) == calls and "5 of filler" in report(model)
    assert ("attention_merge" in gpu_path.launched) == (method is MAM)


@pytest.mark.on("gpu", "interpreter")
@pytest.mark.parametrize(
    "problem",
    [
        Attention("GQA", heads=4, kv_heads=2, size=16, packed=(20, 0, 1, 9), causal=True, route="vendor"),
        Attention("a window", size=16, packed=(20, 9), window=5, route="vendor"),
    ],
    ids=name_of,
)
def test_the_vendor_route_takes_packed_sequences(gpu_path, flash_calls, problem):
    assert_passes(problem, gpu_path, HALF)
    assert len(flash_calls) == 1 and {"attention_merge", "attention_merge_grad"} == set(gpu_path.launched)


@pytest.mark.on("interpreter")
def test_varlen_attention_that_fails_its_first_check_gives_way_to_our_kernels(gpu_path, monkeypatch):
    monkeypatch.setattr(trust, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(trust, "verdicts", {})
    monkeypatch.setattr(
        trust, "probe", lambda name, *key, own=trust.probe: ("vendor" in name and own(name, *key)) or None
    )
    monkeypatch.setattr(varlen, "_options", lambda call: {"scale": 2 * call.scale})
    with pytest.warns(pk.FallbackWarning, match="by the vendor route failed its first check"):
        pk.fuse(base().to(HALF))(**batch())
    assert gpu_path.launched.count("attention_forward") == 2


def test_the_stand_in_differentiates_its_own_dropout():
    q, k, v = (torch.randn(1, heads, 8, 8).to(HALF).requires_grad_() for heads in (4, 2, 2))
    offsets, d_out = torch.tensor([0, 3, 8], dtype=torch.int32), torch.randn(8, 4, 8).to(HALF)

    def attend(v, rate):
        torch.manual_seed(0)
        call = planned.api.checked_call(q, k, v, None, None, dropout=rate, cu_seqlens=offsets)
        return varlen.attend(call, 5)[0][0]

    with varlen_on_cpu.registered():
        weights = attend(torch.eye(8, dtype=HALF).expand(1, 2, 8, 8), 0.5).transpose(0, 1)
        ours = torch.autograd.grad(attend(v, 0.5), (q, k, v), d_out)
    own = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)).bool()
    assert 0.3 < (weights[:, own] == 0).float().mean() < 0.7 and not weights[:, ~own].any()
    wide_q, wide_k, wide_v = q[0].float(), *(t[0].float().repeat_interleave(2, 0) for t in (k, v))
    scores = (wide_q @ wide_k.mT / 8**0.5).masked_fill(~own, -torch.inf)
    out = (scores.softmax(-1) * 2 * (weights != 0)) @ wide_v
    torch.testing.assert_close(
        ours, torch.autograd.grad(out, (q, k, v), d_out.transpose(0, 1).float()), rtol=0, atol=0.05
    )


TREE = Attention("", packed=(40, 9, 0, 17, 1, 20, 9), shared=(0, 30, 35, 21, 25, 0, 3), kv_heads=1, causal=True)


@pytest.mark.oldest
@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize("prefix", [0, 5])
def test_flash_attention_takes_each_level_of_shared_keys(target, flash_calls, prefix, request):
    request.node.add_marker("may_launch_nothing")
    with contextlib.nullcontext() if target.name == "gpu" else varlen_on_cpu.registered():
        assert_passes(replace(TREE, prefix=prefix, route="vendor"), target, HALF)
    assert [call.causal for call in flash_calls] == [True, False, False]


@pytest.mark.on("gpu", "interpreter")
@pytest.mark.parametrize("method", [pk.LoRA(2), MAM], ids=["LoRA", "MAM"])
@pytest.mark.parametrize("long", [False, True], ids=["short", "long"])
def test_flash_attention_is_the_default_for_long_shared_prompts(gpu_path, flash_calls, monkeypatch, method, long):
    monkeypatch.setattr(shared_keys, "LONG", 9 if long else 10)
    model = stirred(pk.adapt(base().to(gpu_path.device, HALF), method))
    inputs = prompts.padded(prompts.groups(), device=gpu_path.device)
    assert gpu_steps.errors(model, inputs, None)["passed"]
    assert "sharing saved 36 of" in report(model) and "of filler" in report(model)
    assert (len(flash_calls), gpu_path.launched.count("attention_forward")) == ((4, 0) if long else (0, 2))


def test_the_gpus_varlen_kernels_take_our_arguments():
    q, k = (torch.empty(1, 9, heads, 64, device="meta", dtype=HALF).transpose(1, 2) for heads in (4, 2))
    call = planned.api.checked_call(q, k, k, None, None, window=3, cu_seqlens=q.new_empty(3, dtype=torch.int32))
    out, lse = varlen.over_keys(call, 5)
    grads = varlen.grads_over_keys(call, planned.Upstream(q, out, lse, None, None), 5)
    assert [tensor.shape for tensor in (out, lse, *grads)] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]


class Trace(TorchDispatchMode):
    """Every launch, with its grid, shapes and scalars. A new `Packing` stands for a copy from the host."""

    def __init__(self):
        super().__init__()
        self.events = []

    def note(self, name, *arguments):
        described = tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), arguments)
        self.events.append((name, repr(described)))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.note(func.__name__, args, kwargs)
        return func(*args, **kwargs or {})


def traced(step, prepare, lengths):
    rows = [([5 + i] * n, [5] * n if step.generates else 0) for i, n in enumerate(lengths)]  # none begin alike
    [inputs], trace = gpu_cases.batches(rows, 1, dry_run.CPU), Trace()

    def new_packing(*args, own=packing.Packing.__init__):
        trace.note("Packing")
        own(*args)

    with dry_run.as_on_a_gpu(), stub_driver("sm_90"):
        model = prepare(step, gpu_cases.base_of(step, dry_run.CPU, HALF))
        pk.explain(model)
        with (
            launches.counting(through_the_driver=False) as counter,
            mock.patch.object(handles, "launch", lambda kernel, *args, **k: trace.note(kernel.__name__, args, k)),
            mock.patch.object(packing.Packing, "__init__", new_packing),
            counter,
            trace,
        ):
            model(**inputs).loss.backward()
    return trace


ROBERTA, WITH_MAM, LLAMA = (replace(step, layers=3, narrow=True) for step in gpu_cases.STEPS[:3])


def with_grid(step, model):
    return pk.adapt(model, pk.HyperGrid(rows=4, cols=4, train_backbone=False)).train()


@pytest.mark.parametrize(
    ("step", "prepare"),
    [(ROBERTA, gpu_cases.ours), (WITH_MAM, gpu_cases.ours), (LLAMA, gpu_cases.ours), (ROBERTA, with_grid)],
    ids=["RoBERTa", "MAM", "Llama", "HyperGrid"],
)
def test_batches_in_one_bucket_launch_the_same_in_their_layers_and_never_wait(step, prepare):
    def in_layers(trace):
        """From the first attention to the last, forward and backward."""
        names = [name for name, _ in trace.events]
        ours = [i for i, name in enumerate(names) if name.startswith(("attention_", "_flash"))]
        backward = next(i for i in ours if "backward" in names[i] or "grad" in names[i])
        norms = [i for i, name in enumerate(names) if name.startswith("add_norm")]
        last = max(i for i in ours if i < backward)
        return trace.events[ours[0] : last + 1] + trace.events[backward : max(norms[-1], ours[-1]) + 1]

    traces = [traced(step, prepare, lengths) for lengths in ((200, 9, 48), (130, 200, 3), (31, 200, 33))]
    one, larger, other = map(in_layers, traces)
    assert one == other != larger and traces[0].events != traces[2].events
    assert not [name for name, text in traces[0].events if "200, 200])" in text]  # no mask is built
    counts = collections.Counter(name for name, _ in one)
    assert not [name for name in counts if name.startswith((*launches.WAITS, "Packing", "lift_fresh"))]
    assert (counts[FLASH], counts["attention_forward"]) == ((0, 3) if step is WITH_MAM else (3, 0))
    assert not [name for name in counts if name.startswith(("index_put_", "masked_fill", "_scaled_dot"))]


def test_without_a_prefix_or_padding_an_adapted_model_keeps_sdpa_with_no_mask():
    with dry_run.as_on_a_gpu(), stub_driver("sm_90"):
        model = pk.adapt(base().to(HALF), pk.BitFit())
        pk.explain(model)
        with (
            launches.counting(through_the_driver=False),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=lambda q, *a, **k: q) as sdpa,
        ):
            model(**batch(lengths=(7, 7)))
    assert [call.kwargs["attn_mask"] for call in sdpa.call_args_list[-2:]] == [None, None]


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize(("family", "count"), [("llama", 1), ("gemma3_text", 2), ("roberta", 2)])
def test_attention_is_planned_once_for_each_kind_of_layer_and_gives_the_same_bits(target, monkeypatch, family, count):
    options = {"num_hidden_layers": 4, "attention_dropout": 0.1, "attention_probs_dropout_prob": 0.1}
    options |= {"layer_types": ["sliding_attention", "full_attention"] * 2} if family == "gemma3_text" else {}
    model = stirred(pk.adapt(base(family, **options), MAM)).to(target.device)
    inputs, found = batch(family, target.device), []
    model(**inputs)
    for plans, made in ((attention.plans, count), (lambda: None, 0 if target.name != "gpu" else 4)):
        monkeypatch.setattr(attention, "plans", plans)
        torch.manual_seed(0)
        with mock.patch.object(planned, "plan", wraps=planned.plan) as planning:
            found.append(results(model, inputs))
        assert planning.call_count == made
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.on("cpu", "gpu")
def test_a_planned_attention_has_no_second_derivative(target):
    q = target.randn(2, 2, 5, 8)
    out = planned.plan(q, q, q, None, None, backend=None).run(q, q, q, None, None)
    [grad] = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.on("cpu", "gpu")
def test_the_rotary_embedding_is_packed_once_and_no_causal_mask_is_built(target):
    model, inputs, trace = (
        pk.fuse(base("mistral", use_cache=False)).to(target.device),
        batch(device=target.device),
        Trace(),
    )
    model(**inputs)
    with trace:
        model(**inputs)
    counts = collections.Counter(name for name, _ in trace.events)
    assert counts["index_select.default"] == 4  # the states, the cosines, the sines and the head's input
    assert not [name for name, text in trace.events if "Size([3, 1, 9, 9])" in text]
