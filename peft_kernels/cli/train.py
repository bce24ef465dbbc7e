"""`peft-kernels train`: from a labelled file to an adapter."""

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist

from peft_kernels.cli import common, data_options
from peft_kernels.cli.progress import Display

_METHODS = (
    "mam, lora, dora, prefix, prompt, bitfit, parallel, sequential, houlsby, pfeiffer, multi-head, hypergrid, delta, "
    "full"
)


def register(commands: Any) -> None:
    parser = commands.add_parser("train", help="train an adapter on a labelled file")
    add, flag = parser.add_argument, {"action": "store_true", "default": None}
    add("--model", metavar="NAME", help="on the Hugging Face hub, or a folder")
    add(
        "--method",
        action="append",
        help=f"{_METHODS}; default: mam, and lora for chat. With options: lora:rank=8. Repeat it to combine",
    )
    add("--train", action="append", metavar="FILE", help="for several tasks, NAME=FILE for each")
    add("--eval", action="append", metavar="FILE", help="scored at the end; NAME=FILE as for --train")
    add("--out", metavar="DIR")
    add("--config", type=Path, metavar="FILE", help="a TOML file with any of these settings; a flag overrides it")
    add("--task", help="classification, multilabel, regression, tagging, seq2seq, causal or chat; default: by the data")
    add("--from-adapter", metavar="RUN", help="go on from what an earlier train wrote, with its base and method")
    add("--quantize", choices=("4bit",), help="load the base in NF4, as QLoRA does")
    add("--eval-split", type=float, metavar="SHARE", help="hold out so much of --train, and keep the best step on it")
    add(
        "--eval-steps", type=common.positive, metavar="N", help="between evaluations; default: ten a run, or each epoch"
    )
    add("--patience", type=common.positive, metavar="N", help="stop after N evaluations that bring no gain")
    add("--class-weights", choices=("balanced",), help="weigh rare labels up")
    add("--report-to", action="append", metavar="NAME", help="tensorboard, wandb, or any other that the Trainer knows")
    add("--resume", action="store_true", help="go on from the checkpoint in DIR")
    add("--overwrite", action="store_true", help="replace an earlier run in DIR")
    add("--epochs", type=float, metavar="N", help="default: 3, and more for a small file")
    add("--max-steps", type=common.positive, metavar="N", help="in the place of --epochs")
    add("--learning-rate", type=float, metavar="RATE", help="one for all tensors; by default each kind has its own")
    add("--ignore-divergence", **flag, help="train on where the loss rises or the model collapses")
    add("--weight-decay", type=float, metavar="RATE", help="default: 0.1")
    add("--max-length", type=common.positive, metavar="N", help="tokens in a row; default: 512, or the model's limit")
    add("--temperature", type=float, metavar="T", help="of mixing several tasks: 1 is by their sizes; default: 2")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--noisytune", type=float, nargs="?", const=0.15, metavar="STRENGTH", help="noise the base first; alone: 0.15")
    add(
        "--vocab",
        nargs="?",
        const=True,
        metavar="PATH",
        help="add words: with word2vec trained on the texts, with a vector file, or from a folder of the vocab command",
    )
    add("--max-new-words", type=common.positive, metavar="N", help="for --vocab")
    add("--distill", **common.DISTILL)
    add("--save-steps", type=common.positive, metavar="N", help="between checkpoints; default: 100")
    add("--accumulate", type=common.positive, metavar="N", help="take each step in N parts, to save memory")
    add("--gradient-checkpointing", **flag, help="save memory by computing each layer twice")
    add("--fsdp", **flag, help="under torchrun, shard the model with FSDP2 in the place of DDP")
    data_options.add(parser, labelled=True)
    parser.set_defaults(run=run)


def _named(texts: list[str]) -> list[tuple[str | None, str]]:
    pairs = (text.split("=", 1) if "=" in text and not os.path.exists(text) else (None, text) for text in texts)
    return [(name, path) for name, path in pairs]


def _values(values: dict[str, Any], flags: dict[str, Any], settings: Any) -> dict[str, Any]:
    """Under the flags."""
    if "train" in flags:
        named = _named(flags.pop("train"))
        flags["tasks"] = [{"train": path} | ({"name": name} if name else {}) for name, path in named]
    held, values = _named(flags.pop("eval", [])), settings.overridden(values, settings.anchored(flags, Path()))
    tasks = values["tasks"]
    for name, path in held:
        own = [task for task in tasks if task.get("name") == name or (name is None and len(tasks) == 1)]
        if len(own) != 1 or [other for other, _ in held].count(name) > 1:
            raise ValueError(f"--eval {path} must be the one held-out file of one task; name that task as in --train")
        own[0]["eval"] = os.path.abspath(path)
    return values


def _way_on(running: Any, folder: Any, before: object, out: str) -> str:
    """A checkpoint that is as it was `before` is another run's."""
    if folder.has(running.CHECKPOINT) and folder.earlier() != before:
        return f"To go on: peft-kernels train --resume --out {shlex.quote(out)}"
    return "No checkpoint of this run was written yet, so give the same command again."


def _show(record: dict[str, Any], folder: Any, out: str) -> None:
    for task, scores in record["metrics"].items():
        print(f"{task}: " + ", ".join(f"{name} {value:.4g}" for name, value in scores.items()))
    files, formats = data_options.training("folder").files, data_options.training("exporting").formats(folder.path)
    others = {"transformers": files.holds_whole_model(folder.path), "peft": folder.has(files.PEFT_CONFIG)}
    tools = ["peft-kernels predict", "pk.from_pretrained", *filter(others.get, others)]
    print(f"Saved in {out}. It opens in {', '.join(tools[:-1])} and {tools[-1]}.")
    if formats:
        print(
            f"For other tools: peft-kernels export --adapter {shlex.quote(out)} --to {'|'.join(formats)} --out FOLDER"
        )
    else:
        print("No other tool can hold it; a run of --method lora can be exported.")


def run(args: argparse.Namespace) -> int:
    flags, (settings, running) = data_options.given(args), map(data_options.training, ("settings", "running"))
    modes = {name: flags.pop(name) for name in ("resume", "overwrite")}
    with common.as_usage_errors():
        values = settings.read_toml(flags.pop("config")) if "config" in flags else {}
        if not isinstance(out := flags.pop("out", values.pop("out", None)), str):
            raise ValueError("--out is missing")
        folder = running.Folder(Path(out).expanduser().absolute())
        earlier, unfinished = folder.earlier(), folder.has(running.CHECKPOINT)
        if modes["resume"] and not values and not {"model", "from_adapter"} & flags.keys():
            if earlier is None:
                raise ValueError(f"{out} has no checkpoint; give the whole command again")
            if unfinished:
                folder.check_checkpoint()
            elif earlier["format"] > 1 and not modes["overwrite"]:  # its record has no paths to read again
                if flags:
                    raise ValueError(f"the run in {out} is finished; to have it scored on other files, use evaluate")
                print(f"the run in {out} is finished already", file=sys.stderr)
                _show(earlier, folder, out)
                return 0
            values = earlier["settings"]
        chosen, before = settings.settings_of(_values(values, flags, settings)), None if modes["resume"] else earlier
        try:
            with Display() as display:
                record = running.train(chosen, folder.path, **modes, watcher=display)
        except KeyboardInterrupt:
            print(_way_on(running, folder, before, out), file=sys.stderr)
            raise
        except data_options.training("folder").WriteError as error:
            raise OSError(f"{error}; make room there. {_way_on(running, folder, before, out)}") from error
    if dist.is_initialized():
        dist.destroy_process_group()
    if "metrics" in record:
        _show(record, folder, out)
    return 0
