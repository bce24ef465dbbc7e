"""`peft-kernels evaluate`: a trained folder's scores on a labelled file."""

import argparse
from typing import Any

from peft_kernels.cli import common, data_options
from peft_kernels.cli.progress import Display

_OF_SOURCE = ("name", "label_separator", *data_options.READING)


def register(commands: Any) -> None:
    parser = commands.add_parser("evaluate", help="score a trained adapter on a labelled file")
    parser.add_argument("--adapter", required=True, metavar="DIR", help="that train wrote")
    parser.add_argument("--input", "--eval", required=True, metavar="FILE")
    parser.add_argument("--plot", "--out", dest="picture", metavar="FILE", help="default: confusion.png in DIR")
    parser.add_argument("--task-name", dest="name", metavar="NAME", help="which of several tasks")
    parser.add_argument("--model", metavar="NAME", help="the base, if it is no longer where it was")
    common.add_json(parser)
    data_options.add(parser, labelled=True)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options, evaluating = data_options.given(args), data_options.training("evaluating")
    source = evaluating.Source(options.pop("input"), **{name: options.pop(name, None) for name in _OF_SOURCE})
    file = options.pop("json", None)
    with common.as_usage_errors(), Display() as display:
        report = evaluating.evaluate(source=source, say=display.say, **options)
    if report.classes:
        rows = (
            [name, *(f"{v:,}" if k == "rows" else f"{v:.3f}" for k, v in own.items())]
            for name, own in report.classes.items()
        )
        common.print_table({}, ["label", *next(iter(report.classes.values()))], rows)
    baseline = "always the mean" if "RMSE" in report.scores else "majority baseline"
    for name, value in report.scores.items():
        print(
            f"{name} {value:.4g}" + (f" ({baseline}: {report.baseline[name]:.4g})" if name in report.baseline else "")
        )
    if report.picture is not None:
        print(f"The picture is {report.picture}")
    common.write_json(file, {name: value for name, value in report._asdict().items() if name != "picture"})
    return 0
