"""The `peft-kernels` command. Each sub-command's file parses and prints, and nothing more."""

import argparse
import sys
from collections.abc import Sequence

from peft_kernels.backends.choice import BackendError
from peft_kernels.cli import bench, check, evaluate, export, info, predict, train, tune, vocab
from peft_kernels.cli.common import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="peft-kernels", description="Adapt models, and check and time the kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, evaluate, predict, export, vocab, check, bench, tune, info):
        command.register(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (BackendError, UsageError) as error:
        print(f"peft-kernels: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
