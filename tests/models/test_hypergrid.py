"""HyperGrid in a model: its numbers against the formula, and its gate under padding, packing and caches."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from harness import families
from harness.families import FAMILIES, GENERATORS, assert_alike, assert_same_results, batch, results, stirred
from harness.state import pickled, trainable
from transformers.pytorch_utils import Conv1D

import peft_kernels as pk

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
VARIANTS = ["L2", "LG", "GL", "outgate"]
IDS = torch.tensor([2, 0, 1])


def by_task(family):
    return FAMILIES[family][1] == "CAUSAL_LM"


def grid(variant="L2", tasks=False, **options):
    return pk.HyperGrid(variant, 1 if variant == "outgate" else 4, 6, tasks=3 if tasks else None, **options)


def gated(family, target, *others, variant="L2", tasks=False, **options):
    method = grid(variant, tasks or by_task(family), **options)
    return stirred(pk.adapt(families.base(family), method, *others)).to(target.device)


def inputs_for(family, target, tasks=False, **options):
    ids = {"task_ids": IDS.to(target.device)} if tasks or by_task(family) else {}
    return batch(family, target.device, **options) | ids


def by_hand(model, family, variant, task_ids=None, literal=False):
    """A plain model with the same parameters, whose hooks build each row's weight as the paper writes it."""
    plain, weights = families.base(family).to(model.device), dict(model.named_parameters(remove_duplicate=False))
    for path, module in plain.named_modules():
        for name in module._parameters:
            module._parameters[name] = weights.get(f"{path}.{name}")

    def hook(path, layer):
        own = {name.split("default.")[1]: p for name, p in weights.items() if name.startswith(f"{path}.hypergrid.")}
        linears = [m for m in layer.modules() if isinstance(m, (torch.nn.Linear, Conv1D))]
        firsts, seen = [m for m in linears if getattr(m, "nf", None) == 48 or getattr(m, "out_features", 0) == 48], []
        firsts[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))

        def gate(second, args, _):
            h, x0, h0 = args[0], seen[-1][:, 0], args[0][:, 0]
            if task_ids is not None:
                x0 = own["task_inputs.weight"][task_ids]
                h0 = F.silu(firsts[0](x0)) * firsts[1](x0) if family == "llama" else None
            weight = second.weight.T if isinstance(second, Conv1D) else second.weight
            if variant == "outgate":
                scale = (x0 @ own["col_map"].T).sigmoid().repeat_interleave(8, 1) * (1 if literal else 2)
                return F.linear(h * scale[:, None], weight, second.bias)
            a = own["row_vector"].expand(3, 4) if variant == "GL" else x0 @ own["row_map"].T
            b = own["col_vector"].expand(3, 6) if variant == "LG" else h0 @ own["col_map"].T
            blocks = torch.einsum("br,bc->brc", a, b).sigmoid().repeat_interleave(8, 1).repeat_interleave(8, 2)
            y = h @ (weight * (1 + blocks) * (1 if literal else 2 / 3)).mT
            return y if second.bias is None else y + second.bias

        plain.get_submodule(path).register_forward_hook(gate)

    for path in {name.split(".hypergrid.")[0] for name in weights if ".hypergrid." in name}:
        hook(path, plain.get_submodule(path.rsplit(".", 1 if path.count(".") < 5 and "fc2" in path else 2)[0]))
    return plain


@pytest.mark.parametrize(
    ("family", "variant", "literal"),
    [
        *((family, "LG", False) for family in FAMILIES),
        *((family, variant, False) for family in ("t5 gated", "llama") for variant in ("L2", "GL", "outgate")),
        ("t5", "L2", True),
        ("t5", "outgate", True),
    ],
)
def test_loss_and_gradients_equal_the_formula(target, family, variant, literal):
    model, inputs = gated(family, target, variant=variant, literal=literal), inputs_for(family, target)
    ours = results(model, inputs)
    assert len(target.launched) >= 8 and any("hypergrid" in name for name in target.launched)
    model.zero_grad()
    loss = by_hand(model, family, variant, inputs.pop("task_ids", None), literal)(**inputs).loss
    loss.backward()
    assert_alike(ours, {"loss": loss.detach()} | {name: p.grad for name, p in trainable(model).items()}, share=2e-4)


@pytest.mark.sample(5)
@pytest.mark.parametrize("family", FAMILIES)
def test_step_zero_is_the_pretrained_model(target, family):
    base, inputs = families.base(family).to(target.device).eval(), inputs_for(family, target)
    expected = families.real_logits(base, {name: tensor for name, tensor in inputs.items() if name != "task_ids"})
    for variant in VARIANTS:
        model = pk.adapt(copy.deepcopy(base), grid(variant, by_task(family)), pk.Houlsby(4), pk.ParallelAdapter(4))
        torch.testing.assert_close(families.real_logits(model, inputs), expected, rtol=0, atol=2e-5)


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("variant", "each"),
    [("L2", 768 * 32 + 3072 * 128), ("LG", 768 * 32 + 128), ("GL", 32 + 3072 * 128), ("outgate", 128 * 768)],
)
def test_added_parameters_on_t5_bases_shape(target, variant, each):
    with torch.device("meta"):
        model = hf.T5ForConditionalGeneration(hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12))
    before = model.num_parameters()
    report = pk.explain(pk.adapt(model, pk.HyperGrid(variant)))
    assert model.num_parameters() - before == report.adapter == 24 * each
    assert report.trainable == report.total
    assert sum(layer.method.startswith(f"HyperGrid {variant}") for layer in report.layers) == 24


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("train_backbone", [True, False])
def test_two_steps_change_what_was_asked_for_and_nothing_else(target, variant, train_backbone):
    model = pk.adapt(families.base("t5"), grid(variant, train_backbone=train_backbone)).to(target.device)
    before, optimizer = copy.deepcopy(dict(model.named_parameters())), torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        results(model, batch("t5", target.device))
        optimizer.step()
    changed = {name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])}
    assert changed == {name for name in before if train_backbone or ".hypergrid." in name}


@pytest.mark.parametrize("train_backbone", [True, False])
@pytest.mark.parametrize("family", ["t5", "llama", "bert"])
def test_what_trains_is_float32_on_a_half_precision_base(target, family, train_backbone):
    method = grid("L2", by_task(family), train_backbone=train_backbone)
    model = stirred(pk.adapt(families.base(family).bfloat16(), method, pk.MAM(3, 4, 2.0, 8))).to(target.device)
    assert {parameter.dtype for parameter in trainable(model).values()} == {torch.float32}
    assert (model.get_input_embeddings().weight.dtype == torch.float32) == train_backbone
    with torch.autocast(target.device.type, torch.bfloat16, enabled=train_backbone):
        assert all(value.isfinite().all() for value in results(model, inputs_for(family, target)).values())


@pytest.mark.parametrize("form", ["2-D", "4-D", "additive"])
def test_left_padding_in_an_encoder_and_a_decoder(target, form):
    """T5 has no absolute positions, so its rows must come out as they do alone. Its decoder starts with the pad id."""
    model, source = gated("t5", target).eval(), batch("t5", target.device, left=True)
    answer = batch("t5", target.device, lengths=(3, 7, 5), left=True)
    ids, real = answer["input_ids"], answer["attention_mask"].bool()
    ids[real & (real.cumsum(1) == 1)] = families.PAD
    sees = real[:, None, None] & torch.ones(7, 7, device=target.device).tril().bool()
    mask = {"2-D": real, "4-D": sees, "additive": ~sees * -1e4}[form]
    inputs = {"input_ids": source["input_ids"], "attention_mask": source["attention_mask"]}
    together = model(**inputs, decoder_input_ids=ids, decoder_attention_mask=mask).logits
    for row, (text, seen) in enumerate(zip(source["input_ids"], source["attention_mask"].bool(), strict=True)):
        alone = model(input_ids=text[seen][None], decoder_input_ids=ids[row, real[row]][None]).logits
        torch.testing.assert_close(together[row, real[row]], alone[0], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "tasks", "by"),
    [("t5", False, "mask"), ("t5", True, "mask"), ("bert", False, "mask"), ("llama", True, "")],
)
def test_packed_sequences_come_out_as_they_do_alone(target, family, tasks, by):
    model = gated(family, target, tasks=tasks).eval()
    stack = model.encoder if family == "t5" else model.base_model
    ids = torch.randint(3, 50, (2, 9), device=target.device)
    pieces = [ids[0, :4], ids[0, 4:], ids[1]]
    positions = torch.cat([torch.arange(len(piece)) for piece in pieces]).view(2, 9).to(target.device)
    owner = (positions == 0).cumsum(1)
    options = {"attention_mask": (owner[:, :, None] == owner[:, None])[:, None]} if by == "mask" else {}
    options |= {} if family == "t5" else {"position_ids": positions, "use_cache": False}

    def states(ids, chosen, **options):
        return stack(input_ids=ids, **options, **{"task_ids": chosen} if tasks else {}).last_hidden_state.flatten(0, 1)

    alone = torch.cat([states(piece[None], IDS[i : i + 1]) for i, piece in enumerate(pieces)])
    torch.testing.assert_close(states(ids, IDS, **options), alone, rtol=0, atol=2e-5)


def test_positions_cut_no_sequence_where_the_attention_does_not(target):
    ids, positions = torch.randint(3, 50, (2, 1, 6), device=target.device)[0], torch.arange(6, device=target.device) % 3
    encoder = gated("t5", target).eval().encoder
    assert torch.equal(encoder(ids, position_ids=positions[None])[0], encoder(ids)[0])
    with pytest.raises(ValueError, match=r"has 1 rows; to pack.*use_cache=False"):
        gated("llama", target)(ids, position_ids=positions[None], task_ids=IDS[:2])


@pytest.mark.parametrize("family", ["t5", "bart", "whisper", "llama"])
def test_no_position_of_a_decoder_depends_on_a_later_token(target, family):
    model, inputs = gated(family, target).eval(), inputs_for(family, target, left=True)
    del inputs["labels"]
    name = "input_ids" if family == "llama" else "decoder_input_ids"
    if family != "llama":
        answer = batch("t5", target.device, left=True)
        inputs |= {name: answer["input_ids"], "decoder_attention_mask": answer["attention_mask"]}
    logits = model(**inputs).logits
    for column in range(1, 9):
        changed = inputs[name].clone()
        changed[:, column:] = torch.randint_like(changed[:, column:], 3, 50)
        assert torch.equal(model(**inputs | {name: changed}).logits[:, :column], logits[:, :column])


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("family", "tasks"), [*((name, False) for name in GENERATORS), ("t5", True), ("whisper", False)]
)
def test_cached_uncached_and_static_decoding_agree_with_beams(target, family, tasks):
    model, inputs = (
        gated(family, target, pk.Prefix(3, 8), tasks=tasks).eval(),
        inputs_for(family, target, tasks, left=True),
    )
    del inputs["labels"]
    options = {"max_new_tokens": 5, "num_beams": 3, "num_return_sequences": 2, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    generate = hf.GenerationMixin.generate  # Whisper's own needs a tokenizer's tables
    ways = ({"use_cache": False}, {}, {"cache_implementation": "static"}, {"cache_implementation": "static"})
    expected, *others = (generate(model, **inputs, **options, **way) for way in ways)
    for other in others:
        assert torch.equal(other.sequences, expected.sequences)
        torch.testing.assert_close(other.sequences_scores, expected.sequences_scores, rtol=0, atol=2e-5)


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, hf.Cache))


CACHE = "cache" if "cache" in hf.modeling_outputs.Seq2SeqLMOutput.__dataclass_fields__ else "past_key_values"


def test_a_decoders_gates_go_with_its_cache(target):
    """Through a copy, a change of rows, another generation in between, and a start that is all padding."""
    model, source = gated("t5", target).eval(), batch("t5", target.device)
    answer = batch("t5", target.device, lengths=(7, 3, 5), left=True)
    ids, mask = answer["input_ids"], answer["attention_mask"]

    def decode(rows, begin, end, cache=None):
        inputs = {name: source[name][rows] for name in ("input_ids", "attention_mask")} | {CACHE: cache}
        return model(**inputs, decoder_input_ids=ids[rows, begin:end], decoder_attention_mask=mask[rows, :end])

    with torch.no_grad():
        rows = torch.arange(3, device=target.device)
        whole, cache = decode(rows, 0, 7).logits, copy.deepcopy(cache_of(decode(rows, 0, 3)))
        decode(rows.flip(0), 0, 2)
        cache.reorder_cache(order := rows.roll(1))
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(chosen := torch.tensor([4, 1, 2, 5], device=target.device))
        rows = order.repeat_interleave(2)[chosen]
        rest = torch.cat([decode(rows, begin, end, cache).logits for begin, end in ((3, 5), (5, 6), (6, 7))], 1)
        real = mask[rows, 3:].bool()
        torch.testing.assert_close(rest[real], whole[rows, 3:][real], rtol=0, atol=2e-5)
        with pytest.raises(RuntimeError, match="holds 7 tokens but not HyperGrid's gates"):
            cache.cross_attention_cache.layers.pop()
            decode(rows, 6, 7, cache)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["t5", "bart", "bert", "gpt2", "llama", "vit"])
def test_two_passes_and_one_backward_under_checkpointing(target, family, reentrant):
    plain = gated(family, target, pk.MAM(3, 4, 2.0, 8), train_backbone=family == "t5")
    model = pickled(plain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    other = inputs_for(family, target, lengths=(3, 8, 5), left=True)
    other |= {"task_ids": other["task_ids"].flip(0)} if by_task(family) else {}
    assert_same_results(model, plain, inputs_for(family, target), other)


@pytest.mark.exhaustive
@pytest.mark.newest
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_compiles_to_one_graph(target, family):
    torch.compiler.reset()
    model, inputs = gated(family, target), inputs_for(family, target)
    expected = results(model, inputs)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_alike(results(model, inputs), expected)


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("family", "methods", "options", "message"),
    [
        ("llama", [grid()], {}, r"decoder-only.*HyperGrid\(tasks=N\)"),
        ("t5", [pk.HyperGrid(rows=5, cols=6)], {}, "5 × 6 does not divide the 32 × 48 weight.*rows.* 2, 4, 8, 16$"),
        ("t5", [grid(), grid("LG")], {}, "both want the FFN's second matrix"),
        ("bert", [grid()], {"chunk_size_feed_forward": 2}, "chunk_size_feed_forward"),
    ],
)
def test_a_model_that_cannot_take_it_is_left_as_it_was(target, family, methods, options, message):
    model = families.base(family, **options)
    before = repr(model), model.config._attn_implementation
    with pytest.raises(ValueError, match=message):
        pk.adapt(model, pk.Houlsby(4), *methods)
    assert (repr(model), model.config._attn_implementation) == before


@pytest.mark.on("cpu")
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("family", "ids", "message"),
    [
        ("llama", None, "needs task_ids"),
        ("llama", IDS + 1, "task_ids holds 3; with tasks=3, an id runs from 0 to 2"),
        ("llama", IDS[:2], "task_ids has 2 entries, but the batch has 3 rows"),
        ("llama", [0, 1, 2], "task_ids must be a tensor, not list"),
        ("t5", IDS, r"not adapted with HyperGrid\(tasks=...\)"),
    ],
)
def test_bad_task_ids(target, family, ids, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gated(family, target)(**batch(family), task_ids=ids)
