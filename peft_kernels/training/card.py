"""A run's model card and loss plot."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from peft_kernels import plots
from peft_kernels.training.folder import CARD, PLOT
from peft_kernels.training.spec import Spec

_PIPELINES = {"classification": "text-classification", "tagging": "token-classification"}


def _table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> str:
    lines = (header, ("---",) * len(header), *rows)
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def write(folder: Path, spec: Spec, run: dict[str, Any]) -> None:
    """It names files without their folders, since a card may be published."""
    plots.losses(run["losses"], folder / PLOT)
    settings, local = run["settings"], Path(spec.model).is_absolute()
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
            f"{run['steps']:,} of {settings['batch_size']} rows, in {run['dtype']}, with seed {settings['seed']}",
        ),
        ("Optimiser", f"AdamW at {run['learning_rate']:g}, with a linear warm-up and decay"),
        ("Time", f"{run['seconds']:,.0f} s, at {run['tokens'] / run['seconds']:,.0f} tokens a second"),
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
        "## Scores",
        _table(("Held-out data", "Metric", "Value"), scores) if scores else "No held-out data was given.",
        "## Training",
        _table(("", ""), facts),
        f"![The training loss]({PLOT})",
    ]
    (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
