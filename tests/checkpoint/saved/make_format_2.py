"""Writes the runs in format-2/, beside release-0.1.0's bases. Run it once, in this folder, at the format's release."""

import shutil
from pathlib import Path
from unittest import mock

from peft_kernels.cli import main
from peft_kernels.cli.progress import Display

FOLDER, BASE = Path("format-2"), "release-0.1.0/bert"
ROWS = [("red", 101.5), ("green", 102.25), ("blue", 104), ("red red", 101), ("green blue", 103), ("blue blue", 105)]
TRAIN = f"train --model {BASE} --train {FOLDER}/train.csv --eval-split 0.3 --max-steps 6 --save-steps 4 --batch-size 4"


def interrupt(self: Display, done: int, *_: object) -> None:
    if done == 5:
        raise KeyboardInterrupt


shutil.rmtree(FOLDER, ignore_errors=True)
FOLDER.mkdir()
(FOLDER / "train.csv").write_text("text,label\n" + "".join(f"{text},{value}\n" for text, value in ROWS))
line = f"{TRAIN} --method lora:rank=2 --dtype float32 --out {FOLDER}"
assert main(f"{line}/finished".split()) == 0
with mock.patch.object(Display, "step", interrupt):
    assert main(f"{line}/unfinished".split()) == 130
line = f"predict --adapter {FOLDER}/finished --input {FOLDER}/train.csv --out {FOLDER}/expected.jsonl"
assert main(line.split()) == 0
(FOLDER / "finished/loss.png").unlink()
