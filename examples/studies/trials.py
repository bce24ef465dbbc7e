"""One run of `train` with its scores, and the file that keeps them."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import sources
import torch
import transformers as hf

import peft_kernels as pk
from peft_kernels import atomic, cli
from peft_kernels.training import Task, running, task_gates
from peft_kernels.training.settings import Settings

Trial = dict[str, Any]  # `Settings`, with `data` and `split` for its tasks, and `words` for the flags of `vocab`
Result = dict[str, Any]
RESULTS = "methods.jsonl"
_DEFAULTS: Trial = {"dtype": "bfloat16"}
_SCORES = ("entity F1", "accuracy", "perplexity")  # the first that a task has


def key_of(trial: Trial) -> str:
    return json.dumps(trial, sort_keys=True)


def read_results(path: Path) -> dict[str, Result]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {key_of(entry["trial"]): entry["result"] for entry in map(json.loads, lines)}


def write_results(path: Path, results: dict[str, Result]) -> None:
    lines = (json.dumps({"trial": json.loads(key), "result": results[key]}) + "\n" for key in sorted(results))
    with atomic.replacing(path) as new:
        new.write_text("".join(lines), encoding="utf-8")


def _tokens(folder: Path, trial: Trial, data: Path) -> int:
    """Of the scored sentences, with their special tokens."""
    texts = [" ".join(row["tokens"]) for row in sources.rows_of(trial["data"][0], data, trial["split"])[1]]
    return sum(map(len, hf.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]))


def _gate_difference(folder: Path, names: list[str]) -> float:
    """The root mean square of a multiplier's distance from its mean over the tasks."""
    tasks = [Task(name, f"{name}: ", [("a text", 0)]) for name in names]
    gates = task_gates(*pk.from_pretrained(folder), tasks)
    by_task = torch.stack([torch.stack(list(own.values())) for own in gates.values()])
    return float(by_task.var(0, correction=0).mean().sqrt())


def _new_words(trial: Trial, data: Path, folder: Path) -> str:
    """From the training sentences, as `train --vocab` takes them."""
    texts = [" ".join(row["tokens"]) for row in sources.rows_of(trial["data"][0], data, trial["split"])[0]]
    (corpus := folder / "corpus.txt").write_text("\n".join(texts), encoding="utf-8")
    line = ["vocab", "--model", trial["model"], "--corpus", str(corpus), "--seed", str(trial["seed"]), "--overwrite"]
    if cli.main([*line, *trial["words"].split(), "--out", out := str(folder / "words")]):
        raise ValueError(f"vocab {trial['words']} failed")
    return out


def _trained(trial: Trial, data: Path, folder: Path) -> Result:
    options = {name: value for name, value in (_DEFAULTS | trial).items() if name not in ("data", "split", "words")}
    if "words" in trial:
        options["vocab"] = _new_words(trial, data, folder)
    tasks = [sources.source(task, data, trial["split"], folder, len(trial["data"]) > 1) for task in trial["data"]]
    try:
        record = running.train(Settings(tasks=tasks, **options), run := folder / "run", resume=True)
    except ValueError as error:
        if (found := re.match(r"(?:the run diverged by|the loss is \S+ at) step ([\d,]+)", str(error))) is None:
            raise
        return {"diverged": int(found[1].replace(",", ""))}
    scores = [next(own[name] * (1 if name == "perplexity" else 100) for name in _SCORES if name in own)
              for own in record["metrics"].values()]  # fmt: skip
    result = {"scores": [round(score, 3) for score in scores], "steps": record["steps"]}
    result |= {"parameters": record["parameters"]["adapter"] or record["parameters"]["all"]}
    result |= {"first loss": round(record["losses"][0], 3), "last loss": round(sum(record["losses"][-20:]) / 20, 3)}
    if trial["data"] == ["ncbi"]:
        result["tokens"] = _tokens(run, trial, data)
    if trial["method"].startswith("hypergrid"):
        result["gate difference"] = round(_gate_difference(run, [str(task.name) for task in tasks]), 4)
    return result


def run(trial: Trial, data: Path, out: Path) -> Result:
    """Its folder stays until it is done, so that a stopped trial goes on from its checkpoint."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    (folder := out / "unfinished" / hashlib.sha256(key_of(trial).encode()).hexdigest()[:12]).mkdir(
        parents=True, exist_ok=True
    )
    result = _trained(trial, data, folder)
    shutil.rmtree(folder)
    return result
