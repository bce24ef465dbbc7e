"""A `SentenceTransformer` and a `CrossEncoder` lose their padding, and keep their adapter wherever they go."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import sentence_transformers as st
import torch
import transformers as hf
from datasets import Dataset
from harness import families
from harness.families import stirred
from harness.state import pickled, trainable
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import peft_kernels as pk

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["3 4", "5 6 7 8 9 10 11", "12", "4 9 20"]
PAIRS = list(zip(TEXTS, reversed(TEXTS[1:] + TEXTS[:1]), strict=True))
METHODS = {
    "LoRA": (pk.LoRA(),),
    "DoRA": (pk.LoRA(dora=True),),
    "MAM": (pk.MAM(2, 4, prefix_hidden=8),),
    "Houlsby": (pk.Houlsby(4),),
    "Prompt and BitFit": (pk.Prompt(2), pk.BitFit()),
    "HyperGrid": (pk.HyperGrid("LG", 2, 2),),
}
KINDS = {"embedder": st.SentenceTransformer, "reranker": st.CrossEncoder}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    found = {}
    for family in ("bert", "qwen3"):
        torch.manual_seed(0)
        families.base(family, num_labels=1).save_pretrained(folder := tmp_path_factory.mktemp(family))
        families.tokenizer().save_pretrained(folder)
        found[family] = str(folder)
    return found


def outputs(model):
    if isinstance(model, st.CrossEncoder):
        return model.predict(PAIRS, convert_to_tensor=True).clone()
    return model.encode(TEXTS, convert_to_tensor=True).clone()


def assert_same(ours, theirs):
    torch.testing.assert_close(outputs(ours), outputs(theirs), atol=2e-5, rtol=1e-4)


def is_packed(model):
    return "ran packed" in pk.explain(model).last_call[0]


@pytest.mark.parametrize(("kind", "family"), [("embedder", "bert"), ("embedder", "qwen3"), ("reranker", "bert")])
def test_a_fused_model_loses_its_padding(bases, kind, family):
    plain = KINDS[kind](bases[family], device="cpu")
    plain.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert_same(fused := pk.fuse(copy.deepcopy(plain)), plain)
    assert is_packed(fused)
    for model in (fused.train(), plain.train()):
        features = model(model.preprocess(PAIRS if kind == "reranker" else TEXTS))
        features["scores" if kind == "reranker" else "sentence_embedding"].sin().sum().backward()
    assert is_packed(fused)
    families.assert_alike(*({name: p.grad for name, p in trainable(own).items()} for own in (fused, plain)))
    assert sorted(vars(pk.unfuse(fused)[0])) == sorted(vars(plain[0]))


def test_a_module_of_the_users_and_an_explicit_option_keep_the_padding(bases):
    class Everything(modules.Pooling):
        pass

    own = st.SentenceTransformer(modules=[modules.Transformer(bases["bert"]), Everything(32)], device="cpu")
    stock = pk.fuse(pk.fuse(st.SentenceTransformer(bases["bert"], device="cpu"), unpad=False))
    for model in (pk.fuse(own), stock):
        outputs(model)
        assert not is_packed(model)


@pytest.mark.sample(6)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_saved_and_opened_again(bases, tmp_path, kind, method):
    model = stirred(pk.adapt(KINDS[kind](bases["bert"], device="cpu"), *METHODS[method]))
    model.save(str(tmp_path / "theirs"))
    pk.save(model, tmp_path / "ours")
    portable = method == "LoRA"
    for folder in (tmp_path / "theirs", tmp_path / "ours"):
        assert_same(again := KINDS[kind](str(folder), device="cpu", trust_remote_code=not portable), model)
        assert portable or is_packed(again)
        assert_same(pk.load(KINDS[kind](bases["bert"], device="cpu"), folder), model)
    assert_same(pickled(model), model)
    assert is_packed(model)


def test_a_dense_module_and_every_adapter_are_kept(bases, tmp_path):
    def fresh():
        parts = [modules.Transformer(bases["bert"]), modules.Pooling(32), modules.Dense(32, 8)]
        return st.SentenceTransformer(modules=parts, device="cpu")

    model = stirred(pk.adapt(stirred(pk.adapt(fresh(), pk.MAM(2, 4), name="a")), pk.LoRA(), name="b"))
    pk.save(model, tmp_path)
    assert_same(pk.load(fresh(), tmp_path), model)
    assert_same(again := st.SentenceTransformer(str(tmp_path), device="cpu", trust_remote_code=True), model)
    assert_same(pk.set_adapter(again, "a"), pk.set_adapter(model, "a"))
    wider = fresh()
    wider[2] = modules.Dense(32, 9)
    with pytest.raises(pk.CheckpointError, match="the saved Dense does not fit"):
        pk.load(wider, tmp_path)
    assert pk.list_adapters(wider) == []


def test_a_merged_model_is_a_plain_one(bases, tmp_path):
    model = stirred(pk.adapt(st.SentenceTransformer(bases["bert"], device="cpu"), pk.LoRA()))
    expected = outputs(model)
    pk.merge(model).save(str(tmp_path))
    assert type(model[0]) is modules.Transformer and "forward" not in vars(model[0])
    torch.testing.assert_close(outputs(st.SentenceTransformer(str(tmp_path), device="cpu")), expected)


@pytest.mark.exhaustive
def test_it_opens_in_a_process_that_has_not_imported_us(bases, tmp_path):
    model = stirred(pk.adapt(st.SentenceTransformer(bases["bert"], device="cpu"), *METHODS["MAM"]))
    pk.save(model, tmp_path)
    opened = f"st.SentenceTransformer({str(tmp_path)!r}, device='cpu', trust_remote_code=True)"
    program = f"import sentence_transformers as st; print({opened}.encode({TEXTS}).tolist())"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.splitlines()[-1]
    torch.testing.assert_close(torch.tensor(json.loads(printed)), outputs(model), atol=2e-5, rtol=1e-4)


def trainer_for(model, folder, callbacks=(), **options):
    first, second = map(list, zip(*PAIRS, strict=True))
    rows, kinds = {"a": first, "b": second}, (st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments)
    loss = MultipleNegativesRankingLoss
    if isinstance(model, st.CrossEncoder):
        rows, loss = rows | {"label": [0.0, 1.0, 1.0, 0.0]}, BinaryCrossEntropyLoss
        kinds = st.CrossEncoderTrainer, st.CrossEncoderTrainingArguments
    options |= {"max_steps": 3, "learning_rate": 1e-2, "save_steps": 1, "use_cpu": True, "disable_tqdm": True}
    data = dict.fromkeys(("train_dataset", "eval_dataset"), Dataset.from_dict(rows))
    return kinds[0](model, kinds[1](str(folder), **options), **data, loss=loss(model), callbacks=list(callbacks))


@pytest.mark.sample(4)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
def test_their_trainer_resumes_and_brings_back_the_best_step(bases, tmp_path, kind, method):
    def adapted():
        torch.manual_seed(0)
        return pk.adapt(KINDS[kind](bases["bert"], device="cpu"), *METHODS[method])

    class Watch(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen[state.global_step] = outputs(model)

    model, seen = adapted(), {}
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_for(model, tmp_path / "run", [Watch()], eval_strategy="steps", eval_steps=1, **worst)
    trainer.train()
    assert trainer.state.best_global_step < 3
    torch.testing.assert_close(outputs(model), seen[trainer.state.best_global_step])
    trainer_for(resumed := adapted(), tmp_path / "rest").train(str(tmp_path / "run" / "checkpoint-1"))
    torch.testing.assert_close(outputs(resumed), seen[3], atol=1e-4, rtol=1e-3)
