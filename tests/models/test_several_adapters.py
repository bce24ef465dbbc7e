"""Many adapters on one model: each is what it is alone, whether it is switched to or mixed with others in a batch."""

import copy

import pytest
import torch
import transformers as hf
from harness import families
from harness.families import FAMILIES, assert_alike, base, batch, real_logits, stirred
from harness.state import pickled, snapshot, trainable

import peft_kernels as pk
from peft_kernels.cli import main

pytestmark = [pytest.mark.on("cpu", "gpu"), pytest.mark.oldest]
CLOSE = {"rtol": 0, "atol": 5e-5}
METHODS = {
    "lora": [pk.LoRA(2, site="all")],
    "wide": [pk.LoRA(19, "learned", layers=1), pk.Houlsby(3)],
    "parallel": [pk.ParallelAdapter(5, 2.0, "attention"), pk.Pfeiffer(4)],
    "prefix": [pk.Prefix(7, None)],
    "mam": [pk.MAM(3, 4, 2.0, 8)],
}
ROWS = ["mam", "lora", "__base__", "prefix", "wide", "parallel", "lora"]
LENGTHS = (9, 4, 6, 9, 5, 7, 3)


def alone_and_together(family, target, folder, methods=METHODS, **options):
    """A model for each name, and one that has loaded them all."""
    clean = base(family, **options)
    alone, together = {"__base__": clean.to(target.device)}, copy.deepcopy(clean)
    for name, own in methods.items():
        alone[name] = stirred(pk.adapt(copy.deepcopy(clean), *own, name=name))
        pk.save(alone[name], folder / name)
        pk.load(together, folder / name, name)
    return alone, together


def row(inputs, index):
    return {name: tensor[index : index + 1] for name, tensor in inputs.items()}


@pytest.mark.sample(3)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_equals_its_rows_run_apart_and_so_do_its_gradients(target, family, tmp_path):
    alone, model = alone_and_together(family, target, tmp_path)
    inputs = batch(family, target.device, LENGTHS)
    model.train().gradient_checkpointing_enable({"use_reentrant": len(family) % 2 == 0})
    target.launched.clear()
    logits = model(**inputs, adapter_names=ROWS).logits
    assert "gathered_through" in target.launched or "gathered_shrink" in target.launched
    assert not any(name.startswith(("lora", "low_rank")) for name in target.launched)
    model(**inputs)  # another pass, with another choice, before the replay
    families.real(logits, inputs).sin().sum().backward()
    for index, name in enumerate(ROWS):
        own = row(inputs, index)
        expected = families.real(alone[name].train()(**own).logits, own)
        torch.testing.assert_close(families.real(logits[index : index + 1], own), expected, **CLOSE)
        expected.sin().sum().backward()
    for name in METHODS:
        ours = dict(pk.set_adapter(model, name).named_parameters())
        theirs = {key: parameter.grad for key, parameter in trainable(alone[name]).items()}
        assert_alike({key: ours[key].grad for key in theirs}, theirs)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart"])
def test_generation(target, family, options, tmp_path):
    alone, model = alone_and_together(family, target, tmp_path)
    inputs = batch(family, target.device, LENGTHS, left=True)
    del inputs["labels"]
    options = options | {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    ours = model.eval().generate(**inputs, adapter_names=ROWS, **options)
    apart = [alone[name].eval().generate(**row(inputs, index), **options) for index, name in enumerate(ROWS)]
    assert torch.equal(ours, torch.cat(apart))


def test_launches_do_not_grow_with_the_adapters_and_weights_are_gathered_once(target, monkeypatch):
    model, banks, counts = base().to(target.device).eval(), [], []
    monkeypatch.setattr(pk.ops.Bank, "__init__", lambda *a, own=pk.ops.Bank.__init__: banks.append(1) or own(*a))
    for count in range(1, 5):
        pk.adapt(model, pk.LoRA(count), pk.MAM(3, 4, 2.0, 8), name=f"task{count}")
        target.launched.clear(), banks.clear()
        names = (pk.list_adapters(model) * 4)[:4]
        model.generate(
            torch.full((4, 3), 5, device=target.device), adapter_names=names, min_new_tokens=3, max_new_tokens=3
        )
        counts.append((len(target.launched), len(banks)))
    assert len(set(counts)) == 1 and counts[0][1] == 6


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_switching_saving_and_removing(target, family, tmp_path):
    grid = pk.HyperGrid("LG", 4, 6, train_backbone=False)
    others = {"prompt": [pk.Prompt(2), pk.BitFit(), pk.MultiHeadAdapter(3)]} | (
        {} if family == "llama" else {"grid": [grid]}
    )
    alone, model = alone_and_together(family, target, tmp_path, others | METHODS)
    inputs, names = batch(family, target.device), [*others, *METHODS]
    assert pk.list_adapters(model) == names and pk.explain(model).name == "mam"
    for name in names:
        pk.save(model, tmp_path / "again", name)
        expected = real_logits(alone[name], inputs)
        loaded = pk.load(copy.deepcopy(alone["__base__"]), tmp_path / "again")
        torch.testing.assert_close(real_logits(loaded, inputs), expected, **CLOSE)
        assert pk.explain(loaded).trainable == pk.explain(alone[name]).trainable
        torch.testing.assert_close(real_logits(pk.set_adapter(model, name), inputs), expected, **CLOSE)
    model = pickled(copy.deepcopy(model))
    for name in ("mam", "prompt", "lora"):
        pk.remove_adapter(model, name)
        assert not any(f".{name}." in f"{key.replace('.lora.', '.', 1)}" for key in model.state_dict())
    torch.testing.assert_close(
        real_logits(pk.set_adapter(model, "wide"), inputs), real_logits(alone["wide"], inputs), **CLOSE
    )
    for name in pk.list_adapters(model):
        pk.remove_adapter(model, name)
    assert snapshot(model) == snapshot(alone["__base__"])
    torch.testing.assert_close(model.state_dict(), alone["__base__"].state_dict(), rtol=0, atol=0)


def test_a_switch_between_forward_and_backward_and_labels_that_follow_the_head(target, tmp_path):
    model, inputs = base("bert").to(target.device), batch("bert", target.device)
    for name in ("a", "b"):
        stirred(pk.adapt(model, pk.LoRA(2), pk.MAM(3, 4, 2.0, 8), name=name))
        model.config.id2label = dict.fromkeys(range(3), name)
    expected = families.results(model, inputs)
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(**inputs).loss
    assert pk.set_adapter(model, "a").config.id2label[0] == "a"
    loss.backward()
    found = {key: parameter.grad for key, parameter in trainable(pk.set_adapter(model, "b")).items()}
    assert_alike({"loss": loss.detach()} | found, expected)
    assert all(grad is None for key, grad in found.items() if ".a." in key)


def test_one_adapter_mixes_with_the_base_and_dropout_is_each_rows_own(target):
    clean, inputs = base("roberta").to(target.device), batch("roberta", target.device)
    model = stirred(pk.adapt(copy.deepcopy(clean), pk.LoRA(2, dropout=0.5), pk.Prefix(3, 8)))
    first, second = (model(**inputs, adapter_names=["default", "__base__", "default"]).logits for _ in range(2))
    torch.testing.assert_close(first[1], clean(**inputs).logits[1], **CLOSE)
    assert torch.equal(first[1], second[1]) and not torch.equal(first[0], second[0])


@pytest.mark.on("cpu")
def test_the_trainer_trains_a_mixture_and_resumes_all_of_it(target, tmp_path):
    def train(folder, resume=None):
        torch.manual_seed(0)
        model, inputs = base("roberta"), batch("roberta")
        for name in ("a", "b"):
            pk.adapt(model, pk.LoRA(2), name=name)
        options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "remove_unused_columns": False}
        arguments = hf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
        collate = lambda rows: inputs | {"adapter_names": ["a", "b", "a"]}  # noqa: E731
        hf.Trainer(model, arguments, train_dataset=[{}], data_collator=collate).train(resume)
        return model

    unbroken, resumed = (
        train(tmp_path / "unbroken"),
        train(tmp_path / "resumed", str(tmp_path / "unbroken/checkpoint-2")),
    )
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    inputs = batch("roberta")
    for name, folder in (("b", "checkpoint-4"), ("a", "checkpoint-4/a")):
        torch.manual_seed(0)
        loaded = pk.load(base("roberta"), tmp_path / "resumed" / folder)
        torch.testing.assert_close(real_logits(loaded, inputs), real_logits(pk.set_adapter(unbroken, name), inputs))


@pytest.mark.may_launch_nothing
def test_what_cannot_be_done_is_named_and_changes_nothing(target):
    model, inputs = base().to(target.device), batch(device=target.device)
    pk.adapt(pk.adapt(model, pk.Prompt(2), name="prompt"), pk.LoRA(), name="a")
    before, ids = snapshot(model), inputs["input_ids"]
    for call, error, message in (
        (
            lambda: model(**inputs, adapter_names=["a", "b", "a"]),
            ValueError,
            "unknown name 'b'; the model has 'prompt', 'a', '__base__'",
        ),
        (lambda: model(**inputs, adapter_names=["a"]), ValueError, "has 1 names, but the batch has 3 rows"),
        (lambda: model.generate(ids, adapter_names=["a"] * 6, num_beams=2), ValueError, "6 names, but the batch has 3"),
        (lambda: model(**inputs, adapter_names="aaa"), TypeError, "a list with a name for each row"),
        (lambda: model(**inputs, adapter_names=["prompt"] * 3), ValueError, "cannot be mixed"),
        (lambda: pk.adapt(model, pk.LoRA(), name="a"), ValueError, "already has the adapter 'a'"),
        (lambda: pk.adapt(model, pk.LoRA(), name="__base__"), ValueError, "stands for no adapter"),
        (
            lambda: pk.adapt(model, pk.HyperGrid("LG", 4, 6, tasks=2), name="g"),
            ValueError,
            "changes the whole backbone",
        ),
        (lambda: pk.set_adapter(model, "b"), ValueError, "no adapter 'b'; it has 'prompt', 'a'"),
        (lambda: pk.remove_adapter(model, "b"), ValueError, "no adapter 'b'"),
        (lambda: pk.merge(model), ValueError, "remove the others first"),
    ):
        with pytest.raises(error, match=message):
            call()
        assert snapshot(model) == before
    with pytest.raises(ValueError, match=r"it is the active one; call pk\.set_adapter"):
        pk.set_adapter(model, "prompt")(**inputs, adapter_names=["a"] * 3)


def test_bench_decode(target, tmp_path, capsys):
    base().save_pretrained(tmp_path)
    options = ["--device", str(target.device), "--batch", "2", "--tokens", "2", "--rounds", "1"]
    assert main(["bench", "decode", "--model", str(tmp_path), *options]) == 0
    assert capsys.readouterr().out.count("at most 1.25×") == 2


def two_adapters(family, target, **options):
    model = base(family).to(target.device)
    return stirred(
        pk.adapt(pk.adapt(model, pk.LoRA(2), name="a", **options).requires_grad_(False), pk.LoRA(3), name="b")
    )


def test_a_new_adapter_trains_its_head_keeps_the_options_and_its_state_names_the_active_one(target):
    model, inputs = two_adapters("bert", target, unpad=False), batch("bert", target.device)
    assert model.classifier.weight.requires_grad and not model.bert.pooler.dense.weight.requires_grad
    model.bert.pooler.dense.weight.data.mul_(2)
    pooled = model.bert(inputs["input_ids"], adapter_names=["a", "b", "a"]).pooler_output
    assert "unpad=False" in str(pk.explain(model))
    state = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(
        pooled[0], pk.set_adapter(model, "a").bert(inputs["input_ids"]).pooler_output[0], **CLOSE
    )
    with pytest.raises(ValueError, match=r"saved with 'b' active, not 'a'; call pk\.set_adapter"):
        model.load_state_dict(state, strict=False)


def test_the_passes_that_generate_makes_on_its_own_have_the_rows_adapters(target):
    model, ids = two_adapters("llama", target).eval(), torch.tensor([[5, 6, 7]], device=target.device)
    options = {"guidance_scale": 2.0, "max_new_tokens": 2, "output_scores": True, "return_dict_in_generate": True}
    mixed = model.generate(ids, adapter_names=["a"], **options).scores
    torch.testing.assert_close(mixed, pk.set_adapter(model, "a").generate(ids, **options).scores, **CLOSE)


def test_a_changed_base_is_no_base_and_a_half_precision_one_comes_back(target):
    model, inputs = pk.adapt(base("bert").to(target.device, torch.bfloat16), pk.LoRA()), batch("bert", target.device)
    model(**inputs)
    assert pk.remove_adapter(model, "default")(**inputs).logits.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="has no adapter from adapt or load"):
        pk.fuse(model)(**inputs, adapter_names=["default"] * 3)
    pk.adapt(model, pk.LoRA()).bert.embeddings.LayerNorm.requires_grad_(True)
    with pytest.raises(ValueError, match=r"changes bert\.embeddings\.LayerNorm\.weight"):
        pk.adapt(model, pk.LoRA(), name="other")
