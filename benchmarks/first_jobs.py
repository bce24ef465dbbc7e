"""The pieces of work of `first.py`. Each runs in a worker process, and returns its result."""

import contextlib
import fcntl
import gc
import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from peft_kernels.backends import choice, trust
from peft_kernels.bench import cases, gpu_cases, gpu_steps, ops, step_cases
from peft_kernels.bench.cases import Benchmark
from peft_kernels.bench.gpu_cases import GpuStep
from peft_kernels.check.compare import compare
from peft_kernels.check.problems import Attention, Grid
from peft_kernels.cli.common import describe_machine

DEVICE = torch.device(os.environ.get("DEVICE", "cuda"))
SMALL = DEVICE.type == "cpu"
BENCHMARKS = cases.SMOKE if SMALL else cases.GPU
STEPS = [*gpu_cases.STEPS, *gpu_cases.SHARED_PROMPTS]
if SMALL:
    STEPS = [replace(step, narrow=True, layers=2) for step in (*gpu_cases.STEPS[:4], gpu_cases.SHARED_PROMPTS[0])]
TEXT_MODEL = os.environ.get("TEXT_MODEL")  # a pretrained encoder, for the steps on real text
Result = dict[str, Any]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _dtype() -> torch.dtype:
    return torch.bfloat16 if SMALL or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _backend() -> str:
    return choice.choose("auto", DEVICE, _dtype()).backend


@contextlib.contextmanager
def _emptying_cache() -> Iterator[None]:
    """For the other workers."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


def machine() -> Result:
    versions = {name: importlib.metadata.version(name) for name in ("transformers", "peft")}
    return describe_machine(DEVICE, _backend()) | versions | {"dtype": str(_dtype()), "cores": os.cpu_count()}


def check_op(benchmark: Benchmark) -> Result:
    """On fewer rows, which still fill the GPU. One round of the benchmark then compiles its peers."""
    problem = benchmark.problem
    if isinstance(problem, Attention):
        problem = replace(problem, batch=2, queries=min(problem.queries, 1024))
    elif isinstance(problem, Grid):
        problem = replace(problem, batch=min(problem.batch, 8))
    else:
        problem = replace(problem, rows=min(problem.rows, 8003))
    if _backend() == "reference":
        raise RuntimeError(f"no kernel can run: {choice.choose('auto', DEVICE, _dtype()).reason}")
    verdicts = compare(problem, _backend(), DEVICE, _dtype())
    ops.run(benchmark, DEVICE, _dtype(), rounds=1, compiled=not SMALL)
    return {"passed": all(v.passed for v in verdicts), "share_of_allowance": {v.tensor: v.share for v in verdicts}}


def time_op(benchmark: Benchmark) -> Result:
    [result] = ops.run_all([benchmark], DEVICE, _dtype(), rounds=1 if SMALL else 9, compiled=not SMALL)["results"]
    return {name: value for name, value in result.items() if name != "name"}


def check_step(step: GpuStep) -> Result:
    model, autocast = gpu_cases.ours(step, gpu_cases.base_of(step, DEVICE, _dtype())), step.autocast and _dtype()
    [batch] = gpu_cases.batches(gpu_cases.examples(step, 1), 1, DEVICE)
    seconds = gpu_steps.first_step(model, batch, autocast or None)
    with open(__file__) as file, _emptying_cache():
        fcntl.flock(file, fcntl.LOCK_EX)  # the GPU has room for one float32 model at a time
        return {"first_step_seconds": seconds} | gpu_steps.errors(model, batch, autocast or None)


def time_step(step: GpuStep) -> Result:
    return gpu_steps.run(step, DEVICE, _dtype(), rounds=1 if SMALL else 3)


def check_text(step: GpuStep) -> Result:
    """Pretrained weights on rows of Banking77."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL, trust_remote_code=False)
    found, classes = step_cases.examples(
        replace(step, rows=2) if SMALL else step, Path(os.environ["PEFT_KERNELS_DATA"]), tokenizer, 1
    )
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        TEXT_MODEL, num_labels=classes, dtype=_dtype(), trust_remote_code=False
    )
    [batch] = gpu_cases.batches(found, 1, DEVICE, tokenizer.pad_token_id)
    return gpu_steps.errors(gpu_cases.ours(step, base.to(DEVICE)), batch, None)


def run(function: str, *arguments: Any) -> Result:
    with _emptying_cache():
        result = globals()[function](*arguments)
    if faults := trust.faults():  # what was timed is then not our kernel
        raise RuntimeError("; ".join(faults))
    return result
