"""Layers on packed rows, and a last layer on first tokens: the model's own loss, gradients and real outputs."""

import copy

import peft
import pytest
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, assert_same_results, base, batch, stirred, twins, with_lora

import peft_kernels as pk
from peft_kernels.bench.timing import saved_for_backward
from peft_kernels.ops.registration import launcher

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
CLOSE = {"rtol": 0, "atol": 3e-5}


def padded_batch(family, target, left=False):
    """Both sides of an encoder-decoder are padded. A left-padded row's first token has no label."""
    inputs = batch(family, target.device, left=left)
    if FAMILIES[family][1] == "SEQ_2_SEQ_LM":
        inputs["labels"][1, 2:] = inputs["labels"][2, 5:] = -100
    elif left and FAMILIES[family][1] == "CAUSAL_LM":
        inputs["labels"][inputs["attention_mask"].cumsum(1) == 1] = -100
    return inputs


def report(model):
    return "\n".join(pk.explain(model).last_call)


def rows_at_ffns(model, inputs, monkeypatch):
    """How many rows each norm of the layers is given, in order."""
    rows, kernels = [], launcher("add_norm", pk.backends.choice.requested_backend())
    monkeypatch.setattr(kernels, "forward", lambda x, *rest, own=kernels.forward: rows.append(len(x)) or own(x, *rest))
    model(**inputs)
    return rows


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_under_peft_runs_packed_with_the_same_results(target, family, monkeypatch):
    (plain, fused), inputs = twins(with_lora(family), target), padded_batch(family, target)
    assert_same_results(fused, plain, inputs)
    rows = rows_at_ffns(fused, inputs, monkeypatch)
    assert {"vit": 3}.get(family, 19) in rows
    assert (14 in rows) == (FAMILIES[family][1] == "SEQ_2_SEQ_LM")
    assert (3 in rows) == ("first token" in report(fused)) == (inputs["labels"].dim() == 1)
    fused.gradient_checkpointing_enable({"use_reentrant": True})
    assert_same_results(fused, plain, inputs, padded_batch(family, target))


@pytest.mark.sample(6)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_method_gives_what_it_gives_with_padding(target, family):
    by_task = FAMILIES[family][1] == "CAUSAL_LM"
    methods = [pk.MAM(3, 4, 2.0, 8), pk.LoRA(2), pk.Pfeiffer(4), pk.MultiHeadAdapter(3), pk.BitFit()]
    methods += [pk.HyperGrid("L2", 4, 6, tasks=2 if by_task else None)]
    for prompt in ([], [pk.Prompt(2)]):
        padded = stirred(pk.adapt(base(family), *methods, *prompt, unpad=False)).to(target.device)
        packed = pk.fuse(copy.deepcopy(padded), unpad=True)
        inputs = padded_batch(family, target, left=bool(prompt) and FAMILIES[family][1] != "SEQ_CLS")
        inputs |= {"task_ids": torch.tensor([1, 0, 1], device=target.device)} if by_task else {}
        if family == "whisper":
            inputs["labels"] = batch(family, target.device)["labels"]
        assert_same_results(packed, padded, inputs)
        assert "unpad=False" in report(padded) and ("ran packed" in report(packed) or family == "vit")


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["roberta", "llama", "mistral", "t5", "bart"])
def test_pefts_prefix(target, family, use_cache):
    plain, fused = twins(families.with_prefix(family), target)
    assert_same_results(fused, plain, padded_batch(family, target) | {"use_cache": use_cache})
    assert ("ran packed" in report(fused)) == (family != "roberta")  # there peft calls the base model itself


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text", "mbart"])
def test_left_padding_and_holes(target, family, implementation):
    plain, fused = twins(with_lora(family, base(family, attn_implementation=implementation)), target)
    inputs = padded_batch(family, target, left=True)
    inputs["attention_mask"][0, 3] = 0
    if family != "mbart":
        inputs["labels"][0, 3:5] = -100
    assert_same_results(fused, plain, inputs)
    assert "18 of 27 positions ran packed" in report(fused)


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "mbart", "t5"])
def test_outputs_and_caches_keep_their_shape_with_zeros_at_the_padding(target, family):
    plain, fused = twins(base(family).eval(), target)
    inputs = padded_batch(family, target)
    for module in (*plain.modules(), *fused.modules()):
        if isinstance(module, torch.nn.LayerNorm):
            module.bias.data.fill_(0.1)
    ours, theirs = (model(**inputs, output_hidden_states=True) for model in (fused, plain))
    assert list(ours) == list(theirs) and "ran packed" in report(fused) and "first token" not in report(fused)
    seen = inputs["attention_mask"].bool()
    labelled = inputs["labels"] != -100 if plain.config.is_encoder_decoder else seen
    for name, states in theirs.items():
        if name.endswith("hidden_states") or (name == "logits" and states.dim() == 3):
            real = (seen if name.startswith("encoder") else labelled)[..., None]
            expected = states * real if name == "logits" else tuple(each * real for each in states)
            torch.testing.assert_close(ours[name], expected, **CLOSE)
    if family in ("gpt2", "llama"):
        step = {"input_ids": inputs["input_ids"][:, :1], "attention_mask": torch.cat([seen, seen[:, :1]], 1)}
        torch.testing.assert_close(
            fused(**step, past_key_values=ours[2]).logits, plain(**step, past_key_values=theirs[2]).logits, **CLOSE
        )
    assert isinstance(fused(**inputs, return_dict=False), tuple)


def classify(inputs):
    return inputs | {"labels": torch.tensor([0, 1, 1])}


def spans(inputs):
    ends = dict.fromkeys(("start_positions", "end_positions"), torch.tensor([1, 2, 3]))
    return {name: tensor for name, tensor in inputs.items() if name != "labels"} | ends


def tags(inputs, everywhere=False):
    return inputs | {
        "labels": (inputs["input_ids"] % 2).masked_fill((inputs["input_ids"] == 1) & (not everywhere), -100)
    }


def choices(inputs):
    return {name: inputs[name][None] for name in ("input_ids", "attention_mask")} | {"labels": torch.tensor([1])}


def ends_of_text(inputs):
    last = inputs["attention_mask"].sum(1, keepdim=True) - 1
    return classify(inputs) | {"input_ids": inputs["input_ids"].scatter(1, last, 2)}


@pytest.mark.parametrize(
    ("family", "head", "left", "change", "reason"),
    [
        ("bert", "TokenClassification", False, tags, "19 of 27"),
        ("bert", "MaskedLM", False, tags, "19 of 27"),
        ("distilbert", "MultipleChoice", False, choices, "first token"),
        ("llama", "SequenceClassification", True, classify, "19 of 27"),
        ("gpt2", "SequenceClassification", False, classify, "19 of 27"),
        ("bart", "SequenceClassification", False, ends_of_text, "19 of 27"),
        ("t5", "TokenClassification", False, tags, "19 of 27"),
        ("bert", "QuestionAnswering", False, spans, "a span's softmax"),
        ("bert", "TokenClassification", False, lambda inputs: tags(inputs, True), "reads a padded position"),
        ("bert", "SequenceClassification", True, classify, "reads a padded position"),
        ("llama", "CausalLM", True, dict, "reads a padded position"),
        ("llama", "CausalLM", False, lambda inputs: inputs | {"labels": inputs["input_ids"]}, "reads a padded"),
        (
            "llama",
            "SequenceClassification",
            False,
            lambda i: classify(i) | {"input_ids": i["input_ids"] + 2 * (i["input_ids"] == 1)},
            "reads a padded",
        ),
    ],
)
def test_each_head_is_packed_unless_it_reads_padding(target, family, head, left, change, reason):
    config = families.config(family, num_labels=2)
    plain, fused = twins(getattr(hf, f"AutoModelFor{head}").from_config(config).eval(), target)
    inputs = {name: tensor.to(target.device) for name, tensor in change(batch(family, left=left)).items()}
    assert_same_results(fused, plain, inputs)
    assert reason in report(fused)


def test_a_model_with_no_head_or_with_the_users_own_keeps_its_padding(target):
    class Mean(hf.BertForSequenceClassification):
        pass

    inputs = batch("bert", target.device)
    del inputs["labels"]
    for kind in (hf.BertModel, Mean):
        plain, fused = twins(kind(families.config("bert")).eval(), target)
        ours, theirs = (model(**inputs, output_hidden_states=True).hidden_states for model in (fused, plain))
        torch.testing.assert_close(ours, theirs, **CLOSE)
        assert "has no head that we know" in report(fused)


def test_a_users_hook_sees_padded_rows(target):
    model, shapes = pk.fuse(with_lora("bert")).to(target.device), []
    layer = model.get_base_model().bert.encoder.layer[1]
    with layer.intermediate.register_forward_hook(lambda module, args, output: shapes.append(output.shape[:2])):
        model(**batch("bert", target.device))
    assert shapes == [(3, 9)] and "layer.1.intermediate has a hook" in report(model)


def test_a_dropped_last_layer_still_gives_the_shape_back(target):
    plain, fused = twins(with_lora("bart", base("bart", encoder_layerdrop=0.5, decoder_layerdrop=0.5)), target)
    inputs = padded_batch("bart", target)
    for seed in range(6):
        torch.testing.assert_close(*(torch.manual_seed(seed) and model(**inputs).loss for model in (fused, plain)))


def test_other_methods_of_peft_that_tell_rows_apart_keep_the_padding(target):
    config = peft.LoHaConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    plain, fused = twins(stirred(peft.get_peft_model(base(), config)), target)
    assert_same_results(fused, plain, batch(device=target.device))
    assert "may tell rows apart" in report(fused)


def test_t5s_position_bias_does_not_grow_with_the_square_of_the_packed_length(target):
    model, sizes = pk.fuse(base("t5")).to(target.device), []
    for rows in (20, 200):
        with saved_for_backward() as saved:
            model(**batch("t5", target.device, lengths=(9, 4) * (rows // 2)))
        sizes.append(sum(saved.values()))
    assert "1,300 of 1,800" in report(model) and sizes[1] < 10 * sizes[0]


@pytest.mark.may_launch_nothing
def test_bad_options_are_named_before_anything_changes(target):
    model = base()
    with pytest.raises(TypeError, match="unpad must be True or False"):
        pk.fuse(model, unpad="no")
    with pytest.raises(ValueError, match="pass fused_loss=True with it"):
        pk.adapt(model, pk.LoRA(), label_smoothing=0.1)
    assert "is not adapted or fused" in str(pk.explain(model))


def test_a_loss_of_the_callers_finds_the_pad_before_a_left_padded_row(target):
    plain, fused = twins(with_lora("gpt2"), target)
    inputs = batch("gpt2", target.device, left=True)
    read = inputs.pop("labels")[:, 1:] != -100
    torch.testing.assert_close(*(model(**inputs).logits[:, :-1][read] for model in (fused, plain)), **CLOSE)


def test_a_users_module_in_a_layer_and_a_list_of_layers_that_was_cut(target):
    class Leaning(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x) + x[:, :1]

    (plain, fused), inputs = twins(base("gpt2"), target), batch("gpt2", target.device)
    for model in (plain, fused):
        model.transformer.h = model.transformer.h[:1]
    assert_same_results(fused, plain, inputs)
    assert "ran packed" in report(fused)
    for model in (plain, fused):
        model.transformer.h[0].mlp = Leaning(model.transformer.h[0].mlp)
    assert_same_results(fused, plain, inputs)


@pytest.mark.parametrize("fused_loss", [False, True])
def test_ctrl_c_leaves_nothing_behind(target, fused_loss):
    def interrupt(*args):
        raise KeyboardInterrupt

    plain, fused = twins(base().train(), target)
    inputs = batch(device=target.device)
    with fused.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pk.fuse(fused, fused_loss=fused_loss)(**inputs)
    torch.testing.assert_close(*(model(inputs["input_ids"]).logits for model in (fused, plain)), **CLOSE)


def test_a_replica_of_data_parallel_has_no_parameters_to_ask(target, monkeypatch):
    model = pk.fuse(base("bert")).to(target.device)
    monkeypatch.setattr(torch.nn.Module, "parameters", lambda self, recurse=True: iter(()))
    model(**batch("bert", target.device))
    assert "ran packed" in model.last_call[0]
