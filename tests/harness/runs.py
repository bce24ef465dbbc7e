"""Reading what `train` and `predict` write, and stopping a run."""

import json
from pathlib import Path

import safetensors.torch

from peft_kernels.cli.progress import Display

QUICK = "--max-steps 60 --learning-rate 0.01 --batch-size 16"


def jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def record(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())


def weights(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


def predictions(command, file="test.csv", options=""):
    command(f"predict --adapter run --input {file} --out out.jsonl --overwrite {options}")
    return [row["prediction"] for row in lines()]


def break_after(monkeypatch, step):
    def interrupt(self, done, *_):
        if done == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Display, "step", interrupt)
