"""Every method on every family, against a plain model on which hooks compute the method's formula."""

import copy
import itertools

import pytest
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, assert_alike, batch, results, stirred
from harness.formulas import by_formula
from harness.state import trainable

import peft_kernels as pk
from peft_kernels.models.layers import blocks

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]

TOGETHER = {
    "MAM, heads and Houlsby": [pk.MAM(3, 4, "learned", 8), pk.MultiHeadAdapter(3), pk.Houlsby(4)],
    "ungated, LoRA, Pfeiffer and BitFit": [
        pk.Prefix(3, None, gated=False),
        pk.LoRA(2, site="all"),
        pk.Pfeiffer(4),
        pk.ParallelAdapter(4, site="attention"),
        pk.BitFit(),
    ],
}


def assert_equals_formula(model, base, inputs):
    ours = results(model, inputs)
    model.zero_grad()
    loss = by_formula(model, base)(**inputs).loss
    loss.backward()
    assert_alike(ours, {"loss": loss.detach()} | {name: p.grad for name, p in trainable(model).items()}, share=2e-4)


@pytest.mark.parametrize("methods", TOGETHER)
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_the_formulas(target, family, methods):
    base = families.base(family).to(target.device)
    model = stirred(pk.adapt(copy.deepcopy(base), *TOGETHER[methods]))
    assert_equals_formula(model, base, batch(family, target.device))


AXES = (
    ("prefix", "adapter", "lora"),
    ("parallel", "sequential"),
    ("head", "attention", "ffn", "all"),
    ("add", "scaled", "gated"),
)


def test_every_point_of_the_space_runs_on_a_fused_op_or_says_why_not(target):
    base, valid = families.base("bart").to(target.device), 0
    for point in itertools.product(*AXES):
        try:
            delta = pk.Delta(*point, 3, **{"scale": 3.0} if point[3] == "scaled" and point[0] != "prefix" else {})
        except ValueError as error:
            assert any(f"is {value!r}, but " in str(error) for value in point)
            continue
        valid += 1
        target.launched.clear()
        assert_equals_formula(stirred(pk.adapt(copy.deepcopy(base), delta)), base, batch("bart", target.device))
        kernel = {"prefix": "attention", "adapter": "low_rank", "lora": "lora"}[delta.form]
        assert any(name.startswith(kernel) for name in target.launched)
    assert valid == 2 + 2 * 5 + 2 * 3


def test_many_heads_of_a_large_rank_take_several_calls(target):
    base = families.base("llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=36).to(target.device)
    model = stirred(pk.adapt(copy.deepcopy(base), pk.MultiHeadAdapter(50)))
    assert_equals_formula(model, base, batch("llama", target.device))
    assert target.launched.count("low_rank_forward") == 4


def test_adapters_come_after_the_layers_own_dropout(target, monkeypatch):
    """With one seed the hooks draw the model's own masks, and an adapter that adds a constant escapes them."""
    monkeypatch.setattr(blocks.Dropout, "forward", torch.nn.Dropout.forward)
    for family, rate in (("bart", {"dropout": 0.5}), ("vit", {"hidden_dropout_prob": 0.5})):
        base, inputs = families.base(family, **rate).to(target.device).train(), batch(family, target.device)
        model = pk.adapt(copy.deepcopy(base), pk.ParallelAdapter(4), unpad=False)
        losses = [torch.manual_seed(0) and each(**inputs).loss for each in (base, model)]
        torch.testing.assert_close(*losses)
        host = next(module for module in model.modules() if hasattr(module, "parallel"))
        host.parallel["default"].up_bias.data.fill_(1)
        seen = []
        host.register_forward_hook(lambda *call, seen=seen: seen.append(call[2]))
        model(**inputs)
        assert 0.4 < (seen[0] == 1).float().mean() < 0.6


@pytest.mark.parametrize(
    ("family", "auto"),
    [
        *itertools.product(
            ("bert", "distilbert", "t5", "gpt2", "qwen2"),
            (hf.AutoModelForTokenClassification, hf.AutoModelForQuestionAnswering),
        ),
        *((family, hf.AutoModelForSequenceClassification) for family in ("bart", "t5", "gpt2", "gemma3_text")),
        ("distilbert", hf.AutoModelForMaskedLM),
        ("bart", hf.AutoModelForCausalLM),
    ],
)
def test_two_steps_change_the_methods_and_a_task_head_and_nothing_else(target, family, auto):
    base, inputs = auto.from_config(families.config(family, num_labels=2)), batch("llama", target.device)
    kind = auto.__name__.removeprefix("AutoModelFor")
    heads = ("classifier", "classification_head", "score", "qa_outputs")
    frozen = {name for name, _ in base.named_parameters() if not name.startswith(heads)}
    model = pk.adapt(base, pk.MAM(3, 4, 2.0, 8), pk.LoRA(2), pk.MultiHeadAdapter(3), pk.Prompt(2)).to(target.device)
    inputs["input_ids"][:, 3] = 2  # the end of the text, which some heads read
    labels = inputs.pop("labels")
    if kind == "QuestionAnswering":
        inputs |= {"start_positions": labels[:, 0] % 3, "end_positions": labels[:, 1] % 4}
    else:
        inputs["labels"] = {"TokenClassification": labels % 2, "SequenceClassification": labels[:, 0] % 2}.get(
            kind, labels
        )
    before, optimizer = copy.deepcopy(dict(model.named_parameters())), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(2):
        results(model, inputs)
        optimizer.step()
    unchanged = {name for name, parameter in model.named_parameters() if torch.equal(parameter, before[name])}
    assert unchanged - {"qa_outputs.bias"} == frozen  # the softmax over positions cancels that one


@pytest.mark.parametrize("family", ["t5", "gpt2", "bert", "whisper"])
def test_what_trains_is_float32_on_a_half_precision_base(target, family):
    base, inputs = families.base(family).to(target.device), batch(family, target.device)
    for methods in TOGETHER.values():
        model = stirred(pk.adapt(copy.deepcopy(base).bfloat16(), *methods, *[pk.Prompt(2)] * (len(methods) == 3)))
        assert {parameter.dtype for parameter in trainable(model).values()} == {torch.float32}
        halved = {name: t.bfloat16() if t.is_floating_point() else t for name, t in inputs.items()}
        torch.testing.assert_close(
            results(model, halved)["loss"].float(), model.float()(**inputs).loss, rtol=0.05, atol=0
        )


@pytest.mark.sample(1, oldest=0)
@pytest.mark.newest
@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
def test_q_k_and_v_share_a_call_and_the_model_compiles_to_one_graph(target, family):
    torch.compiler.reset()
    model = pk.adapt(families.base(family), pk.LoRA(2), pk.MAM(3, 4, 2.0, 8, layers=0), pk.Pfeiffer(4, layers=1))
    inputs = batch(family, target.device)
    expected = results(stirred(model).to(target.device), inputs)
    assert families.ran(target, "lora") == (2 if family == "llama" else 8)
    if family == "bart":
        model.compile(fullgraph=True, backend="aot_eager")
        assert_alike(results(model, inputs), expected)


def hosts(model):
    return {name.split(".default.")[0] for name in trainable(model) if ".default." in name}


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("family", "method", "expected"),
    [
        ("gpt2", pk.LoRA(layers=-1), ["transformer.h.1.attn.c_attn.lora"]),
        ("llama", pk.LoRA(layers=[0]), [f"model.layers.0.self_attn.{name}_proj.lora" for name in "qv"]),
        ("llama", pk.LoRA(targets=["1.mlp.up_proj", "lm_head"]), ["model.layers.1.mlp.up_proj.lora", "lm_head.lora"]),
        (
            "t5",
            pk.LoRA(site="ffn", stacks="encoder", layers=1),
            [f"encoder.block.1.layer.1.DenseReluDense.{w}.lora" for w in ("wi", "wo")],
        ),
        (
            "bart",
            pk.MAM(stacks="decoder", layers=0, attentions="cross"),
            ["model.decoder.cross_prefix", "model.decoder.layers.0.fc2.parallel"],
        ),
        (
            "t5",
            pk.HyperGrid("LG", 4, 6, stacks="decoder", layers=1),
            ["decoder.block.1.layer.2.DenseReluDense.wo.hypergrid"],
        ),
        ("qwen2", pk.BitFit(layers=0), [f"model.layers.0.self_attn.{name}_proj.bitfit" for name in "qkv"]),
    ],
)
def test_a_method_can_be_limited(target, family, method, expected):
    model = pk.adapt(families.base(family), method)
    assert hosts(model) == set(expected)
    assert sum(layer.method != "attention" for layer in pk.explain(model).layers) == len(expected)
    assert all(grad is not None for grad in results(model.to(target.device), batch(family, target.device)).values())


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ([pk.LoRA(targets=["q_proj", "query"])], "the target 'query' matches no linear layer.* q_proj, k_proj"),
        ([pk.LoRA(layers=2)], "limited to layer 2, but LlamaForCausalLM has 2 layers"),
        ([pk.Prefix(stacks="encoder")], "limited to the encoder, but LlamaForCausalLM has none"),
        ([pk.Houlsby(attentions="cross")], "limited to cross-attention"),
        ([pk.LoRA(), pk.LoRA(4, site="all")], "LoRA r=8 s=2.0 and LoRA r=4 s=2.0 both want model.layers.0.self_attn.q"),
        ([pk.Houlsby(4), pk.Pfeiffer(4, layers=1)], "both want model.layers.1.mlp"),
        ([pk.Prompt(), pk.Prompt()], "both want"),
        ([pk.Prompt(), pk.Prefix(gated=False)], "no prefix can be ungated"),
    ],
)
def test_what_does_not_fit_is_named(target, methods, message):
    model = families.base("llama")
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        pk.adapt(model, *methods)
    assert repr(model) == before


@pytest.mark.may_launch_nothing
def test_both_initialisations(target):
    for method in (pk.LoRA, pk.ParallelAdapter, pk.MultiHeadAdapter):
        zeroed, normal = (trainable(pk.adapt(families.base(), method(64, init=init))) for init in ("lora", "bert"))
        down, up = (next(name for name in zeroed if name.endswith(end)) for end in ("down", "up"))
        assert not zeroed[up].any() and 0.95 < zeroed[down].abs().max() * zeroed[down].shape[-1] ** 0.5 <= 1
        assert [normal[name].std().item() for name in (down, up)] == pytest.approx([0.02] * 2, rel=0.1)


def on_meta(kind, **sizes):
    with torch.device("meta"):
        return kind(kind.config_class(**sizes))


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("method", "share"),
    [
        (pk.Prefix(200), 3.6),
        (pk.ParallelAdapter(200), 2.4),
        (pk.ParallelAdapter(1024), 12.3),
        (pk.LoRA(102, site="ffn"), 6.1),
        (pk.MAM(), 6.7),
    ],
)
def test_parameter_shares_on_bart_larges_shape(target, method, share):
    """The paper leaves out biases, and cuts its figures short."""
    report = pk.explain(model := pk.adapt(on_meta(hf.BartForConditionalGeneration), method))
    biases = sum(parameter.numel() for name, parameter in trainable(model).items() if name.endswith("_bias"))
    assert share <= 100 * (report.adapter - biases) / report.base < share + 0.1


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ("0.1%", pk.Prefix(5, None)),
        (" 0.5 %", pk.MAM(13, 21, 4.0, None)),
        ("6.7%", pk.MAM(30, 508, 4.0, None)),
        (80_000, pk.Prefix(1, None)),
    ],
)
def test_a_budget_goes_to_the_heads_when_tiny_and_to_the_ffn_when_large(target, budget, expected):
    model = on_meta(hf.BartForConditionalGeneration)
    assert pk.for_budget(model, budget) == expected
    report = pk.explain(pk.adapt(model, expected))
    allowed = budget if isinstance(budget, int) else float(budget.strip(" %")) / 100 * report.base
    assert allowed - 73_728 < report.trainable <= allowed
    for bad, message in ((0.5, "must be a share such as"), ("0.01%", "the shortest prefix takes 73,728")):
        with pytest.raises(ValueError, match=message):
            pk.for_budget(model, bad)
