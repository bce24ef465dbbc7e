"""Batches whose rows begin alike."""

import random
import re

import torch

import peft_kernels as pk
from harness.families import assert_alike, results


def tree(seed, words=50, most=9):
    """Rows from a random tree: groups within groups, equal rows, rows inside others, and some that share nothing."""
    draw = random.Random(seed)

    def text(least):
        return [draw.randrange(3, words) for _ in range(draw.randint(least, most))]

    def grow(start, depth):
        if depth == 0:
            return [start + text(1) * (draw.random() < 0.8)]
        return [row for _ in range(draw.randint(1, 2)) for row in grow(start + text(0), depth - 1)]

    prompt = text(most)
    rows = grow(prompt, 2) + grow(prompt, draw.randint(0, 1)) + [text(2) for _ in range(draw.randint(0, 2))]
    return draw.sample(rows, len(rows))


def groups(count=2, rows=3, shared=9, own=(3, 1, 4)):
    prompts = torch.randint(3, 50, (count, shared)).tolist()
    return [
        [*prompt, 3 + row, *torch.randint(3, 50, (own[row] - 1,)).tolist()] for row in range(rows) for prompt in prompts
    ]


def padded(rows, pad=1, side="right", device="cpu", labelled_from=0, positions=None):
    """`side` is "right", "left", or "both", where a row's first token decides how much padding it has before it."""
    length = max(map(len, rows)) + 2 * (side == "both")
    ids, mask = torch.full((len(rows), length), pad), torch.zeros(len(rows), length, dtype=torch.long)
    for row, tokens in enumerate(rows):
        first = {"right": 0, "left": length - len(tokens), "both": tokens[0] % 3}[side]
        ids[row, first : first + len(tokens)], mask[row, first : first + len(tokens)] = torch.tensor(tokens), 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    inputs["labels"] = ids.masked_fill((mask == 0) | (mask.cumsum(1) <= labelled_from), -100)
    if side == "left" if positions is None else positions:
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def report(model):
    return "\n".join(pk.explain(model).last_call)


def saved(model):
    """Tokens, or an encoder's rows, in the last call."""
    found = re.search(r"sharing saved ([\d,]+) of", report(model))
    return int(found[1].replace(",", "")) if found else 0


def distinct_beginnings(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def assert_same(ours, plain, inputs, share=5e-5):
    """The loss and the gradients, and without gradients the logits at real positions."""
    assert_alike(results(ours, inputs), results(plain, inputs), share)
    in_training, given = saved(ours), {name: value for name, value in inputs.items() if name != "labels"}
    real = inputs.get("attention_mask", torch.ones_like(inputs["labels"])).bool()
    with torch.no_grad():
        assert_alike(*({"logits": model(**given).logits[real]} for model in (ours, plain)), share)
    return in_training
