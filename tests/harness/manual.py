"""Reading the manual's pages, and running their code blocks on tiny models and small files."""

import csv
import random
import re
import shlex
import subprocess
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlsplit

import torch
import transformers as hf
from markdown_it import MarkdownIt

from peft_kernels.cli import main

# An FFN of 128 on a width of 32 is the smallest that HyperGrid's default grid divides.
_SIZES = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
MODELS = {
    "FacebookAI/roberta-base": _SIZES,
    "google-bert/bert-base-uncased": _SIZES,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SIZES | {"num_key_value_heads": 1, "head_dim": 16},
    "google-t5/t5-small": {"d_model": 32, "d_ff": 128, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2},
    "sentence-transformers/all-MiniLM-L6-v2": _SIZES,
    "cross-encoder/ms-marco-MiniLM-L6-v2": _SIZES,
    "google/vit-base-patch16-224": _SIZES,
    "openai/whisper-tiny": {"d_model": 36, "encoder_layers": 1, "decoder_layers": 1},
}
_MESSAGES = [
    (text.format(day), label)
    for day in ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday", "payday")
    for text, label in (
        ("I ordered a card on {}, and it has not come.", "card_arrival"),
        ("Why was I charged twice on {}?", "double_charge"),
        ("My PIN has been blocked since {}.", "pin_blocked"),
    )
]


def shrink(name, folder):
    """Saves a random model of the same class, with the real tokenizer or processor."""
    config = hf.AutoConfig.from_pretrained(name, **MODELS[name])
    with torch.random.fork_rng([]):  # the same whichever page asks first
        torch.default_generator.manual_seed(0)
        getattr(hf, config.architectures[0])(config).save_pretrained(folder)
    hf.AutoProcessor.from_pretrained(name).save_pretrained(folder)


def _table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _abstracts(path):
    """More words of BERT's than word2vec's vectors are wide, and a few that it lacks."""
    tokenizer = hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    words = [word for word in tokenizer.convert_ids_to_tokens(range(2100, 2400)) if word.isalpha()]
    words += ["thrombocytopenia", "angioplasty", "nephropathy", "laparoscopic"]
    order = random.Random(0)
    path.write_text("".join(" ".join(order.sample(words, len(words))) + "\n" for _ in range(10)))


INPUTS = {
    "abstracts.txt": _abstracts,
    "train.csv": lambda path: _table(path, ("text", "label"), _MESSAGES[6:]),
    "test.csv": lambda path: _table(path, ("text", "label"), _MESSAGES[:6]),
    "messages.csv": lambda path: _table(path, ("text",), ((text,) for text, _ in _MESSAGES[:6])),
}


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Fenced or indented, at any depth."""
    return [token for token in _tokens(page) if token.type in ("fence", "code_block")]


def _run_command(line):
    match shlex.split(line, comments=True):
        case ["peft-kernels", *arguments]:
            try:
                return main(arguments + ["--max-steps", "2"] * (arguments[:1] == ["train"]))
            except SystemExit as exit_:  # argparse's, for --help too
                return exit_.code
        case _:
            return subprocess.run(["bash", "-e", "-o", "pipefail", "-c", line], stdin=subprocess.DEVNULL).returncode


def run(page):
    """All its blocks in order, in the current folder."""
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        fence = block.map[0] + 1
        where = f"{page.name}:{fence}"
        if block.info == "python":  # the empty lines make a traceback point into the page
            exec(compile("\n" * fence + block.content, str(page), "exec"), namespace)
        elif block.info == "sh":
            for line in filter(None, block.content.replace("\\\n", "").splitlines()):
                status = _run_command(line)
                assert status == 0, f"{where}: `{line}` exited with {status}"
        elif block.info == "toml":
            name = re.match(r"# ([\w-]+\.toml)\n", block.content)
            assert name, f"{where}: the first line must name the file, as in `# run.toml`"
            tomllib.loads(block.content)
            Path(name[1]).write_text(block.content, encoding="utf-8")
        else:
            raise AssertionError(f"{where}: only python, sh and toml blocks can be run, not {block.info!r}")


def _anchors(page):
    """As GitHub makes them of headings."""
    tokens, found = _tokens(page), set()
    for heading in (tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"):
        text = "".join(child.content for child in heading.children)
        anchor = stem = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{stem}-{repeats}"
        found.add(anchor)
    return found


def links(page):
    """The relative links and images, each as (as written, file, anchor)."""
    for child in (child for token in _tokens(page) for child in token.children or ()):
        if address := child.attrGet("href") or child.attrGet("src"):
            url = urlsplit(address)
            if not url.scheme and not url.netloc:
                yield address, (page.parent / unquote(url.path or page.name)).resolve(), unquote(url.fragment)


def broken_links(page):
    return [
        address
        for address, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in _anchors(file))
    ]
