"""Appending to first.jsonl, from any process. As a pytest plugin, it also names each failure as it happens."""

import json
import os
from typing import Any

VARIABLE = "PEFT_KERNELS_FIRST_RESULTS"  # the file's path


def append(stage: str, name: str, **result: Any) -> None:
    with open(os.environ[VARIABLE], "a", encoding="utf-8") as file:
        file.write(json.dumps({"stage": stage, "name": name, **result}, ensure_ascii=False) + "\n")


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        append("tests", report.nodeid, passed=False, error=report.longreprtext[-2000:])
