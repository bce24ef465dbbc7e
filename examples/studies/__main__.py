"""Runs the studies behind docs/choosing.md, and prints their tables.

    python examples/studies budget words --data FOLDER --out OUT

FOLDER holds the data sets that the page lists; by default it is $PEFT_KERNELS_DATA. OUT keeps each result, and the
checkpoints of unfinished runs, so the same command goes on where it was stopped. After a change to the library,
name another OUT.
"""

import argparse
import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import plans
import tables
import trials

from peft_kernels import atomic


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=[*plans.STUDIES, "all"])
    parser.add_argument("--data", type=Path, default=os.environ.get("PEFT_KERNELS_DATA"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each; default: 2")
    parser.add_argument("--no-runs", action="store_true", help="make the tables from what OUT has")
    parser.add_argument("--page", type=Path, help="also write the tables between their marks in this Markdown file")
    args = parser.parse_args()
    if args.data is None and not args.no_runs:
        parser.error("--data is missing, and PEFT_KERNELS_DATA is not set")
    return args


def run(wanted: list[trials.Trial], args: argparse.Namespace) -> None:
    """The first seed of everything comes first."""
    done = trials.read_results(path := args.out / trials.RESULTS)
    left = {key: one for one in sorted(wanted, key=lambda one: one["seed"]) if (key := trials.key_of(one)) not in done}
    pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
    try:
        running = {pool.submit(trials.run, one, args.data, args.out.absolute()): key for key, one in left.items()}
        for count, future in enumerate(as_completed(running), 1):
            done[running[future]] = future.result()
            print(f"{count}/{len(left)}: {running[future]} gave {json.dumps(future.result())}", flush=True)
            trials.write_results(path, done)
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    args = parse()
    studies = {name: make() for name, make in plans.STUDIES.items() if {name, "all"} & set(args.studies)}
    if not args.no_runs:
        run([one for study in studies.values() for one in study.trials], args)
    results = trials.read_results(args.out / trials.RESULTS)
    made = {name: tables.table(study, results) for name, study in studies.items()}
    print(*(f"{name}\n\n{table}\n" for name, table in made.items()), sep="\n")
    if args.page is not None:
        text = re.sub(
            r"(?s)(<!-- (\w+) -->\n).*?(<!-- end -->)",
            lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}" if found[2] in made else found[0],
            args.page.read_text(encoding="utf-8"),
        )
        with atomic.replacing(args.page) as new:
            new.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
