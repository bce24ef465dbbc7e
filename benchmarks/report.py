"""Writes the plot and the marked tables of docs/performance.md, from the files in results/ and from traffic.py.

python benchmarks/report.py
"""

import json
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PAGE, PLOT = ROOT / "docs" / "performance.md", ROOT / "docs" / "steps.svg"
Report = dict[str, Any]


def stored(name: str) -> Report:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())


def table(header: str, rows: Iterator[list[str]]) -> str:
    names = header.split(" | ")
    lines = [names, ["---", *["--:"] * (len(names) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def against(value: float, target: float | None) -> str:
    return f"{value:.2f}×" + ("" if target is None else f" ({target:g}×{', missed' * (value < target)})")


def measures(result: dict[str, float]) -> list[str]:
    speed = [f"{result['seconds']:.2f}", f"{result['tokens_a_second']:,.0f}", f"{result['share_of_limit']:.0%}"]
    return speed + [f"{result[key] / 2**20:,.0f}" for key in ("saved_bytes", "peak_bytes")]


def summary(reports: list[Report]) -> Iterator[list[str]]:
    for r in (report for report in reports if "speedup" in report):
        ratios = against(r["speedup"], r["target"]), against(r["less_saved"], r["target_less_saved"])
        yield [r["name"], f"{r['padding']:.0%}", *ratios]


def details(reports: list[Report]) -> Iterator[list[str]]:
    for report in reports:
        for name, result in report["contenders"].items():
            yield [f"**{report['name']}**" if name == "ours" else name, *measures(result)]


def shared_prompts() -> Iterator[list[str]]:
    for r in stored("shared-cpu")["results"]:
        ours, unshared = r["contenders"].values()
        ratios = against(r["speedup"], r["target"]), against(r["less_saved"], r["target_less_saved"])
        seconds = f"{ours['seconds']:.2f} / {unshared['seconds']:.2f}"
        yield [r["name"].partition("LoRA, ")[2], seconds, f"{ours['share_of_limit']:.0%}", *ratios]


def trl() -> Iterator[list[str]]:
    for r in stored("trl-cpu")["results"]:
        (ours, head), (unshared, its_head) = r["shared"].values(), r["unshared"].values()
        ratios = (against(ratio, r["target"]) for ratio in (unshared / ours, (unshared - its_head) / (ours - head)))
        yield [r["name"], f"{ours:.1f} / {unshared:.1f}", f"{head:.1f} / {its_head:.1f}", *ratios]


def decoding() -> Iterator[list[str]]:
    found = stored("decode-cpu")["contenders"]
    for name, r in found.items():
        ratio = r["token_ms"] / found["the base model, fused"]["token_ms"]
        yield [name, *(f"{r[key]:.0f}" for key in ("first_token_ms", "token_ms", "whole_ms")), f"{ratio:.2f}×"]


def host() -> Iterator[list[str]]:
    for r in stored("host-cpu")["results"]:
        ours, peer = r["contenders"].values()
        pairs = f"{ours['ms']:.0f} / {peer['ms']:.0f}", f"{ours['calls']:,} / {peer['calls']:,}"
        yield [r["name"], *pairs, against(r["speedup"], r["target"])]


def dry_run() -> Iterator[list[str]]:
    columns = (("launches_a_layer", 1), ("bytes_a_layer", 2**20), ("waits", 1), ("host_ms", 1))
    for r in stored("dry-run")["results"]:
        found = list(r["contenders"].values())
        figures = [" / ".join(f"{own[key] / unit:,.0f}" for own in found) for key, unit in columns]
        figures[0] += f" ({r['targets']['launches_a_layer']}{', missed' * ('launches_a_layer' in r['missed'])})"
        speed = against(r["host_speedup"], r["targets"]["host_speedup"])
        yield [r["name"], *figures, speed, str(found[0]["kernels_compiled"])]


def dense() -> Iterator[list[str]]:
    for r in stored("dense-cpu")["results"]:
        times = (f"{ms:,.0f}" for ms in (*(own["ms"] for own in r["contenders"].values()), r["limit_ms"]))
        share = f"{r['share_of_limit']:.0%} ({r['target']:.0%}{', missed' * (r['share_of_limit'] < r['target'])})"
        yield [r["dtype"], *times, f"{r['speedup']:.2f}×", share, f"{r['share_at_median_rate']:.0%}"]


def precision() -> Iterator[list[str]]:
    """A column for AVX2, and one for AVX-512."""
    both = [stored(f"precision-{name}-cpu") for name in ("avx2", "avx512")]
    matmuls, steps = [own["matmul"] for own in both], [own["steps"] for own in both]
    for name in matmuls[0]["contenders"]:
        yield [f"Matmul, GFLOP/s: {name}", *(f"{m['flops'] / m['contenders'][name]['ms'] / 1e6:.0f}" for m in matmuls)]
    yield ["**Ours in bfloat16, over the best in float32**", *(against(m["speedup"], 1.5) for m in matmuls)]
    for index, name in enumerate(("ours, float32", "ours, bfloat16", "ours, NF4", "peft with bitsandbytes, NF4")):
        yield [f"Step, ms: {name}", *(f"{list(s['contenders'].values())[index]['ms']:,.0f}" for s in steps)]
    yield ["Its limit, in float32 / bfloat16", *(" / ".join(f"{ms:,.0f}" for ms in s["limit_ms"]) for s in steps)]
    yield ["**bfloat16 over float32**", *(against(s["bfloat16"], 1.3) for s in steps)]
    yield ["**NF4 over bfloat16**", *(against(s["nf4"], 0.85) for s in steps)]
    yield ["NF4 over peft with bitsandbytes", *(against(s["over_peft"], None) for s in steps)]


def page(reports: list[Report]) -> str:
    traffic = runpy.run_path(str(ROOT / "benchmarks" / "traffic.py"))
    tables = {
        "decoding": table(
            "Model | First token | Each later one | In all | A later one, over the fused base's", decoding()
        ),
        "shared_prompts": table(
            "Batch | Seconds, with / without | Of the limit | As fast (target) | Less saved (target)", shared_prompts()
        ),
        "trl": table("Trainer | Seconds, with / without | In TRL's head | As fast (target) | Outside that head", trl()),
        "host": table("Ours / peft | Milliseconds | Calls | As fast (target)", host()),
        "dry_run": table(
            "Ours / peft / peft with Liger | Launches a layer (target) | MiB a layer | Waits | Host, ms | "
            "Host, as fast as peft (target) | Kernels compiled",
            dry_run(),
        ),
        "dense": table(
            "Base | Ours, ms | peft | Limit | As fast | Of the limit (target) | At the median rate", dense()
        ),
        "precision": table("Figure (target) | AVX2 alone | AVX-512 with bfloat16", precision()),
        "traffic": table(traffic["HEADER"], traffic["rows"]()),
        "summary": table("Step | Padding | As fast (target) | Less saved (target)", summary(reports)),
        "details": table(
            "Ours, and beside it | Seconds | Tokens a second | Of the limit | Saved, MiB | Process, MiB",
            details(reports),
        ),
    }
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- end -->",
        lambda m: f"<!-- {m[1]} -->\n{tables[m[1]]}\n<!-- end -->",
        PAGE.read_text(),
        flags=re.S,
    )


def plot(reports: list[Report]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    raced = [report for report in reports if "speedup" in report]
    figure = Figure(figsize=(8, 0.9 + 0.8 * len(raced)), layout="constrained")
    axes = figure.subplots()
    for row, report in enumerate(raced):
        rates = {name: result["share_of_limit"] for name, result in report["contenders"].items()}
        grouped = [rate for name, rate in rates.items() if "grouped" in name]
        bars = {
            "peft_kernels": [rates["ours"]],
            "the peer": [rates["ours"] / report["speedup"]],
            "the peer, on batches grouped by length": grouped,
        }
        for index, (label, values) in enumerate(bars.items()):
            for value in values:
                colour = ("#0b6e99", "#777777", "#c4c4c4")[index]
                bar = axes.barh(row + 0.27 * (index - 1), 100 * value, 0.25, color=colour, label="_" * row + label)
                axes.bar_label(bar, [f" {report['limit_seconds'] / value:.1f} s"], fontsize=8)
    axes.set(yticks=range(len(raced)), yticklabels=[report["name"] for report in raced], xlim=(0, 100))
    axes.set(xlabel="speed of a training step, in % of what the processor allows")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def reports() -> list[Report]:
    return stored("steps-cpu")["results"]


if __name__ == "__main__":
    PAGE.write_text(page(reports()))
    plot(reports())
