"""A run's model card and loss plot."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from peft_kernels import plots
from peft_kernels.training.folder import CARD, PLOT
from peft_kernels.training.spec import Spec, TaskSpec

_PIPELINES = {
    "classification": "text-classification",
    "multilabel": "text-classification",
    "regression": "text-classification",
    "tagging": "token-classification",
}
_OUTPUTS = {
    "classification": "The class is that of the largest logit.",
    "multilabel": "A text has each label whose logit is over 0, that is, whose sigmoid is over a half.",
    "regression": "The logit is the value, on the labels' own scale.",
    "tagging": "TEXT is the words with spaces between them, and a word's tag is the largest logit at its first token.",
    "seq2seq": "The model generates the answer.",
    "causal": "The model goes on from there, and ends with the end token.",
    "chat": "The model generates the assistant's turn.",
}


def _table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> str:
    lines = (header, ("---",) * len(header), *rows)
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def _form(spec: Spec, task: TaskSpec) -> str:
    """Of one task's input."""
    text = task.prefix + "TEXT"
    if spec.kind == "chat":
        system = [] if task.system is None else [{"role": "system", "content": task.system}]
        messages = json.dumps([*system, {"role": "user", "content": text}], ensure_ascii=False)
        return f'tokenizer.apply_chat_template({messages}, add_generation_prompt=True, return_tensors="pt")'
    paired = task.columns.get("pair") is not None
    text += "\nPAIR" * (paired and spec.writes) + "\n" * (
        spec.kind == "causal" and task.columns.get("label") is not None
    )
    both = ', "PAIR"' * (paired and not spec.writes)
    return f'tokenizer({json.dumps(text, ensure_ascii=False)}{both}, return_tensors="pt")'


def usage(spec: Spec) -> str:
    """The prompt's form, and how to read the outputs."""
    several = len(spec.tasks) > 1
    forms = (
        _form(spec, task) + f"  # {task.name}" * several + f", with task_ids=[{index}]" * (several and spec.gated)
        for index, task in enumerate(spec.tasks)
    )
    notes = [_OUTPUTS[spec.kind]]
    notes += [f"Add {task.offset!r} to the logit{f' of {task.name}' * several}." for task in spec.tasks if task.offset]
    notes += ["The head has each task's outputs in turn."] * (several and not spec.writes)
    notes += ["It takes `task_ids`, with 0 for each row."] * (spec.gated and not several)
    if not spec.writes and any(task.columns.get("pair") for task in spec.tasks):
        notes.append("A tokenizer without a separator token gets the two texts as one, with a line break between.")
    return "````python\n" + "\n".join(forms) + "\n````\n\n" + " ".join(notes)


def rates_of(run: dict[str, Any]) -> str:
    rates = sorted(set(run.get("learning_rates", {}).values())) or [run["learning_rate"]]
    return f"{rates[0]:g}" if len(rates) == 1 else f"rates from {rates[0]:g} to {rates[-1]:g}"


def write(folder: Path, spec: Spec, run: dict[str, Any]) -> None:
    """It names files without their folders, since a card may be published."""
    plots.losses(run["losses"], folder / PLOT)
    settings, local = run["settings"], os.path.isdir(spec.model)
    base, method = Path(spec.model).name if local else spec.model, settings["method"]
    method = method if isinstance(method, str) else " and ".join(method)
    pipeline = _PIPELINES.get(spec.kind, "text-generation")
    header = ModelCardData(base_model=None if local else base, library_name="peft-kernels", pipeline_tag=pipeline)
    scores = [(task, name, f"{value:.4g}") for task, own in run["metrics"].items() for name, value in own.items()]
    files = (Path(source["train"]).name for source in settings["tasks"])
    facts = [
        ("Data", ", ".join(f"{name} ({rows:,} rows)" for name, rows in zip(files, run["rows"], strict=True))),
        ("Parameters", f"{run['parameters']['trained']:,} of {run['parameters']['all']:,} trained"),
        (
            "Steps",
            f"{len(run['losses']):,} of {settings['batch_size']} rows, in {run['dtype']}, with seed {settings['seed']}",
        ),
        ("Optimiser", f"AdamW at {rates_of(run)}, with a linear warm-up and decay"),
        ("Time", f"{run['seconds']:,.0f} s, at {run['tokens'] / run['seconds']:,.0f} tokens a second"),
        *[("Kept", f"step {run.get('best_step')}, the best on held-out rows")] * ("best_step" in run),
        *[("Diverged", f"by step {run.get('diverged')}, where the run stopped")] * ("diverged" in run),
        *[("Base", "in 4 bits: NF4 with double quantisation")] * bool(spec.quantize),
        *[("Class weights", settings["class_weights"])] * bool(settings["class_weights"]),
        *[("NoisyTune", settings["noisytune"])] * bool(settings["noisytune"]),
        *[("Vocabulary", "expanded; use the tokenizer in this folder")] * bool(settings["vocab"]),
        *[("Labels", ", ".join(spec.labels))] * bool(spec.labels),
    ]
    named = f" --task-name {spec.tasks[0].name}" * (len(spec.tasks) > 1)
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {base}, tuned for {spec.kind}",
        f"Trained with `{method}` by peft_kernels.",
        f"```sh\npeft-kernels predict --adapter THIS_FOLDER{named} --input FILE --out predictions.csv\n```",
        "## The prompt's form",
        usage(spec),
        "## Scores",
        _table(("Held-out data", "Metric", "Value"), scores) if scores else "No held-out data was given.",
        "## Training",
        _table(("", ""), facts),
        f"![The training loss]({PLOT})",
    ]
    (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
