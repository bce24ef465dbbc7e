"""One contender of `bench steps`, in a process of its own: it reads a batch from each line, and answers with a time.

It is run by its path, and for a peer imports nothing of ours, so that a peer may live in another environment.
"""

import importlib
import json
import resource
import sys
import time
from typing import Any

import torch
import transformers


def _with_adapters(model: Any) -> Any:
    adapters = importlib.import_module("adapters")
    adapters.init(model)
    parallel = adapters.ParBnConfig(reduction_factor=model.config.hidden_size / 16, scaling=2.0)
    model.add_adapter(
        "mam", adapters.MAMConfig(adapters.PrefixTuningConfig(bottleneck_size=800, prefix_length=16), parallel)
    )
    model.train_adapter("mam")
    return model


def with_peft(model: Any, generates: bool) -> Any:
    peft = importlib.import_module("peft")
    own = ("CAUSAL_LM", "all-linear", 0.05) if generates else ("SEQ_CLS", ["query", "value"], 0.1)
    options = dict(zip(("task_type", "target_modules", "lora_dropout"), own, strict=True))
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, **options))


def with_ours(model: Any, method: str, without: str | None) -> Any:
    pk, generates = importlib.import_module("peft_kernels"), method == "lora on all"
    options = {"unpad": without != "unpadding", "fused_loss": generates and without != "the fused loss"}
    options |= {"share_prompts": False} if without == "shared prompts" else {}
    if method == "mam":
        pk.adapt(model, pk.MAM(prefix_length=16, rank=16, scale=2.0), **options)
    else:
        model = pk.fuse(with_peft(model, generates), **options)
    if without == "first tokens":
        part = model.get_base_model() if hasattr(model, "get_base_model") else model
        head = pk.models.forward.verified_head(part)
        pk.models.patch.state.STATE[part].heads[False] = None, head._replace(first_tokens=False)
    if without == "fused norms, activations and dropouts":
        pk.models.layers.blocks.unfuse_blocks(model)
    return model


def build(model: str, classes: int, method: str, library: str, dtype: str, without: str | None, compiled: bool) -> Any:
    torch.manual_seed(0)
    generates = method == "lora on all"
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForSequenceClassification
    own = {"use_cache": False} if generates else {"num_labels": classes}
    built = kind.from_pretrained(model, dtype=getattr(torch, dtype), trust_remote_code=False, **own)
    if library == "ours":
        return with_ours(built, method, without).train()
    built = (_with_adapters(built) if library == "adapters" else with_peft(built, generates)).train()
    return torch.compile(built, dynamic=True) if compiled else built


def step(model: Any, lists: dict[str, Any]) -> dict[str, float]:
    weights, saved = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = {name: torch.tensor(values) for name, values in lists.items()}
    model.zero_grad()
    start = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(**batch).loss
    loss.backward()
    return {
        "seconds": time.perf_counter() - start,
        "saved_bytes": sum(size for address, size in saved.items() if address not in weights),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    model = build(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(step(model, json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
