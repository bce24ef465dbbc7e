"""Whole training steps beside their peers. Each contender has its own process, and they take turns, batch by batch."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from peft_kernels.bench import limits, step_cases
from peft_kernels.bench.step_cases import Batch, Step

OURS, HALF, SHARING = "ours", "ours, bfloat16", "shared prompts"
Answers = list[dict[str, float]]


@dataclass(frozen=True)
class Contender:
    name: str
    library: str = OURS
    dtype: str = "float32"
    without: str | None = None
    compiled: bool = False
    grouped: bool = False  # it gets the same rows, sorted by length

    @property
    def is_peer(self) -> bool:
        """Of the targets: another library on the same batches, or ours without shared prompts."""
        return (self.library != OURS and not self.grouped) or self.without == SHARING


class WorkerError(RuntimeError):
    pass


def contenders(step: Step, compiled: bool, breakdown: bool, has_adapters: bool) -> Iterator[Contender]:
    yield Contender(OURS)
    if step.target is None:
        return
    if step.groups is not None:
        yield Contender(f"ours without {SHARING}", without=SHARING)
        return
    peer = "adapters" if step.method == "mam" else "peft"
    if peer == "peft" or has_adapters:
        yield Contender(peer, peer)
        yield from [Contender(f"{peer}, compiled", peer, compiled=True)] * compiled
        yield from [Contender(f"{peer}, grouped by length", peer, grouped=True)] * (not step.full)
    yield from [Contender(HALF, dtype="bfloat16")] * step.generates
    parts = ["unpadding"] * (not step.full) + ["the fused loss" if step.generates else "first tokens"]
    for part in (*parts, "fused norms, activations and dropouts") if breakdown else ():
        yield Contender(f"ours without {part}", without=part)


class _Worker(contextlib.ExitStack):
    def __init__(self, python: str, contender: Contender, **options: Any) -> None:
        super().__init__()
        own = {name: getattr(contender, name) for name in ("library", "dtype", "without", "compiled")}
        command = [python, "-P", str(Path(__file__).with_name("step_worker.py")), json.dumps(own | options)]
        self.name, self.log = contender.name, self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process: Any = self.enter_context(subprocess.Popen(command, text=True, **pipes))
        self.callback(self.process.kill)

    def step(self, batch: Batch) -> dict[str, float]:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(batch), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
            self.log.seek(0)
            last = self.log.read().strip().rpartition("\n")[2]
            raise WorkerError(f"{self.name} ended with status {self.process.wait()}: {last}")
        return json.loads(answer)


def _heats(step: Step, chosen: list[Contender]) -> list[list[Contender]]:
    """A language model's contenders do not all fit in memory. Ours is in both heats, and scales the second's times."""
    later = [one for one in chosen if step.generates and (one.grouped or one.without) and not one.is_peer]
    return [[one for one in chosen if one not in later], *[[chosen[0], *later]] * bool(later)]


def _race(
    heat: list[Contender], batches: dict[bool, list[Batch]], rates: list[float], adapters_python: str | None,
    options: dict[str, Any],
) -> dict[Contender, Answers]:  # fmt: skip
    """Each contender warms up on the first and the last batch. `rates` gets BLAS's, as the race goes on."""
    answers: dict[Contender, Answers] = {contender: [] for contender in heat}
    with contextlib.ExitStack() as stack:
        pythons = [adapters_python if one.library == "adapters" else sys.executable for one in heat]
        workers = [stack.enter_context(_Worker(str(p), one, **options)) for p, one in zip(pythons, heat, strict=True)]
        for index in (0, -1, *range(len(batches[False]))):
            for contender, worker in zip(heat, workers, strict=True):
                answers[contender].append(worker.step(batches[contender.grouped][index]))
            rates.append(limits.measure_ceilings(torch.device("cpu"), torch.float32).flops)
    return {contender: found[2:] for contender, found in answers.items()}


def run(step: Step, folder: Path, count: int, chosen: list[Contender], adapters_python: str | None) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(step.model, trust_remote_code=False)
    found, classes = step_cases.examples(step, folder, tokenizer, count)
    orders = {False: found, True: sorted(found, key=lambda example: len(example[0]))}
    batches = {key: step_cases.batches(order, step.rows, tokenizer.pad_token_id or 0) for key, order in orders.items()}
    options: dict[str, Any] = {"model": step.model, "classes": classes, "method": step.method}
    answers: dict[Contender, Answers] = {}
    rates: list[float] = []
    for heat in _heats(step, chosen):
        own = _race(heat, batches, rates, adapters_python, options)
        ours = [sum(a["seconds"] for a in timed) for timed in (answers.get(chosen[0], own[chosen[0]]), own[chosen[0]])]
        drifted = {one: [a | {"seconds": a["seconds"] * ours[0] / ours[1]} for a in own[one]] for one in heat}
        answers = drifted | answers
    answers = {contender: answers[contender] for contender in chosen}

    config = transformers.AutoConfig.from_pretrained(step.model, trust_remote_code=False)
    limit, tokens = (
        step_cases.necessary_flops(step, config, found) / max(rates) / count,
        sum(len(ids) for ids, _ in found),
    )
    results = {}
    for contender, timed in answers.items():
        seconds = statistics.mean(answer["seconds"] for answer in timed)
        results[contender.name] = {
            "seconds": seconds,
            "tokens_a_second": tokens / count / seconds,
            "share_of_limit": limit / seconds,
            "saved_bytes": statistics.mean(answer["saved_bytes"] for answer in timed),
            "peak_bytes": timed[-1]["peak_bytes"],
        }
    positions = sum(len(batch["input_ids"]) * len(batch["input_ids"][0]) for batch in batches[False])
    report = {"name": step.name, "batches": count, "padding": 1 - tokens / positions, "limit_seconds": limit}
    report |= {"flops": max(rates), "target": step.target, "target_less_saved": step.less_saved}
    if peers := [results[contender.name] for contender in chosen if contender.is_peer]:
        fastest = min(peers, key=lambda peer: peer["seconds"])
        report["speedup"] = fastest["seconds"] / results[OURS]["seconds"]
        report["less_saved"] = peers[0]["saved_bytes"] / results[OURS]["saved_bytes"]
    if HALF in results:
        report["bfloat16_over_float32"] = results[HALF]["seconds"] / results[OURS]["seconds"]
    return report | {"contenders": results}
