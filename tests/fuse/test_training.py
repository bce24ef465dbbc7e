"""A fused model under mixed precision, the compiler, trainers, and two processes."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from harness.families import (
    assert_alike,
    assert_same_results,
    base,
    batch,
    lora_config,
    ran,
    results,
    trainable,
    twins,
    with_lora,
    with_prefix,
)

import peft_kernels as pk

pytestmark = pytest.mark.on("cpu", "gpu")


@pytest.mark.sample(6)
@pytest.mark.parametrize("how", ["autocast", "half base", "both"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("method", "family"), [(with_lora, "llama"), (with_lora, "bert"), (with_lora, "t5 gated"), (with_prefix, "llama")]
)
def test_half_precision_is_as_near_to_float32_as_pefts(target, method, family, half, how):
    plain, fused = twins(method(family, base(family).to(torch.float32 if how == "autocast" else half)), target)
    batches = [batch(family, target.device) for _ in range(4)]
    found = []
    for model in (fused, plain):
        with torch.autocast(target.device.type, half, enabled=how != "half base"):
            outputs = [model(**inputs) for inputs in batches]
        grads = torch.autograd.grad(sum(output.loss for output in outputs), list(trainable(model).values()))
        found.append((outputs[0].logits.dtype, [grad.dtype for grad in grads], torch.cat([g.flatten() for g in grads])))
    assert found[0][:2] == found[1][:2]
    exact = torch.cat([grad.flatten() for name, grad in results(plain.float(), *batches).items() if name != "loss"])
    assert (found[0][2] - exact).norm() <= 2 * (found[1][2] - exact).norm()
    assert bool(ran(target, "lora")) == (method is with_lora)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "family", "checkpointing", "backend"),
    [
        (with_lora, "llama", False, "inductor"),
        (with_lora, "roberta", True, "aot_eager"),
        (with_prefix, "llama", True, "aot_eager"),
        (with_prefix, "roberta", False, "aot_eager"),
    ],
)
def test_torch_compile(target, method, family, checkpointing, backend):
    torch.compiler.reset()
    plain, fused = twins(method(family, base(family, num_hidden_layers=1)), target)
    if checkpointing:
        fused.gradient_checkpointing_enable()
    fused.get_input_embeddings()._forward_hooks.clear()  # the compiler cannot trace transformers' requires_grad hook
    fused.compile(backend=backend, fullgraph=method is with_lora and not checkpointing)
    assert_same_results(fused, plain, batch(family, target.device))
    assert ran(target, "attention")
    assert bool(ran(target, "lora")) == (method is with_lora)


def arguments(target, kind, folder, **options):
    common = {"learning_rate": 0.01, "max_steps": 4, "per_device_train_batch_size": 2, "report_to": [], "bf16": False}
    return kind(str(folder), use_cpu=target.device.type == "cpu", dataloader_pin_memory=False, **common | options)


@pytest.mark.sample(1)
@pytest.mark.parametrize("method", [with_lora, with_prefix])
def test_the_stock_trainer(target, tmp_path, method):
    inputs = batch(lengths=(9, 4, 6, 7))
    rows = [{name: tensor[i] for name, tensor in inputs.items()} for i in range(4)]
    found = []
    for checkpointing, model in enumerate(twins(method(), target)):
        options = arguments(
            target, transformers.TrainingArguments, tmp_path, optim="sgd", gradient_checkpointing=bool(checkpointing)
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        found.append({"loss": torch.tensor(trainer.evaluate()["eval_loss"])} | trainable(model))
        assert found[-1]["loss"] < before
    assert_alike(*found)
    assert (tmp_path / "checkpoint-4" / "adapter_model.safetensors").exists()


@pytest.mark.exhaustive
@pytest.mark.skipif(not find_spec("trl"), reason="needs trl")
@pytest.mark.parametrize("trainer_adapts", [False, True])
def test_trls_sft_trainer(target, tmp_path, trainer_adapts):
    import datasets
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(50)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", eos_token="2")
    rows = datasets.Dataset.from_dict({"input_ids": [torch.randint(3, 50, (n,)).tolist() for n in (9, 4, 6, 7)]})
    found = []
    for change in (pk.fuse, pk.unfuse):
        torch.manual_seed(0)
        model, config = (base(), lora_config()) if trainer_adapts else (change(with_lora()), None)
        options = arguments(target, trl.SFTConfig, tmp_path, optim="sgd", save_strategy="no")
        trainer = trl.SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer, peft_config=config)
        if trainer_adapts:
            change(trainer.model)
        found.append({"loss": torch.tensor(trainer.train().training_loss)} | trainable(trainer.model))
    assert_alike(*found)
    assert ran(target, "lora") >= 4 * 8


@pytest.mark.exhaustive
@pytest.mark.on("cpu")
@pytest.mark.may_launch_nothing  # the processes count their own kernels
def test_ddp_and_fsdp2_on_two_processes(target, tmp_path):
    worker = Path(__file__).with_name("two_processes.py")
    command = [sys.executable, worker, (tmp_path / "rendezvous").as_uri()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, worker.parents[1:3]))}
    processes = [
        subprocess.Popen(
            [*command, str(rank)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, text=True
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [output.count("matches") for output in outputs] == [11, 11], outputs[0] + outputs[1]
