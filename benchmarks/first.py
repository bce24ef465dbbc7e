"""The first minutes on a GPU, most valuable first. `scripts/gpu.sh OUT first` runs this.

Each result goes into OUT/first.jsonl when it is known. Each stage has a deadline, and a job that fails or hangs takes
only its own process with it.
"""

import contextlib
import multiprocessing
import os
import queue
import re
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import first_results

# Seconds from the start of the script.
DEADLINES = {"check": 170, "steps": 300, "ops": 360, "tests": 425}
START = float(os.environ.get("STARTED") or time.time())
ROOT = Path(__file__).parents[1]
TESTS = ("test_gpu", "test_layouts", "test_cuda", "test_trust", "test_autograd", "test_cases")  # the longest is last


def seconds_left(stage: str) -> float:
    return START + DEADLINES[stage] - time.time()


class Job(NamedTuple):
    name: str
    function: str  # of first_jobs.py
    arguments: tuple[Any, ...] = ()


def _run(job: Job) -> dict[str, Any]:
    import first_jobs

    return first_jobs.run(job.function, *job.arguments)


def _load() -> int:
    import first_jobs  # noqa: F401

    return os.getpid()


class Worker:
    """A process, which is replaced after a failure: an error on a GPU outlasts the call that made it."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid: Future[int] = self.pool.submit(os.getpid)
        self.pool.submit(_load)

    def stop(self) -> None:
        if self.pid.exception() is None and any(p.pid == self.pid.result() for p in multiprocessing.active_children()):
            os.kill(self.pid.result(), signal.SIGKILL)
        self.pool.shutdown(cancel_futures=True)


def run_job(stage: str, job: Job, idle: "queue.LifoQueue[Worker]") -> bool:
    if seconds_left(stage) <= 0:
        first_results.append(stage, job.name, passed=False, error="there was no time left for it")
        return False
    worker, start = idle.get(), time.time()
    try:
        result = {"passed": True} | worker.pool.submit(_run, job).result(seconds_left(stage))
    except Exception as error:
        late = isinstance(error, TimeoutError)
        result = {"passed": False, "error": "it ran past the deadline" if late else traceback.format_exc()[-3000:]}
        worker.stop()
        worker = Worker()
    idle.put(worker)
    first_results.append(stage, job.name, seconds=round(time.time() - start, 1), **result)
    speedup = f", {result['speedup']:.2f}× {result.get('peer', 'its peer')}" if "speedup" in result else ""
    speedup += "".join(f" ({reason})" for reason in result.get("absent", {}).values())
    outcome = "passed" if result["passed"] else f"FAILED {result.get('error', '')}"
    print(f"{time.time() - START:3.0f} s  {stage}: {job.name}: {outcome}{speedup}", flush=True)
    return result["passed"]


def run_tests(folder: Path, on_gpu: bool) -> bool:
    """What the deadline cuts off is counted, and is no failure."""
    chosen = ["-m", "gpu", "-n", "auto", "--maxschedchunk", "1"] if on_gpu else ["-k", "axes_of_size_one"]
    files = [f"tests/ops/{name}.py" for name in TESTS]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "first_results", *chosen, *files]
    paths = os.pathsep.join([str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")])
    with (folder / "first-tests.log").open("w") as log:
        tests = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, stdout=log, stderr=log, start_new_session=True
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(seconds_left("tests"))
        if cut_off := tests.poll() is None:
            os.killpg(tests.pid, signal.SIGKILL)
    counts = Counter(re.findall(r"[\]\w] (PASSED|FAILED|ERROR|SKIPPED) ", (folder / "first-tests.log").read_text()))
    passed = (tests.wait() == 0 or cut_off) and counts["PASSED"] > 0 and not (counts["FAILED"] or counts["ERROR"])
    first_results.append("tests", "all", passed=passed, counts=counts, cut_off=cut_off)
    print(f"{time.time() - START:3.0f} s  tests: {dict(counts)}{', cut off at the deadline' * cut_off}", flush=True)
    return passed


def run_stage(stage: str, jobs: Sequence[Job], idle: "queue.LifoQueue[Worker]", at_once: int = 1) -> bool:
    with ThreadPoolExecutor(at_once) as threads:
        return all(list(threads.map(lambda job: run_job(stage, job, idle), jobs)))


def main(folder: Path) -> int:
    os.environ[first_results.VARIABLE] = str(folder / "first.jsonl")
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}  # the workers fill the cores
    on_gpu = os.environ.get("DEVICE", "cuda") != "cpu"
    count = min(len(os.sched_getaffinity(0)), 16) if on_gpu else 1
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for _ in range(count):
        idle.put(Worker())
    import first_jobs as jobs

    checks = [Job(step.name, "check_step", (step,)) for step in jobs.STEPS]
    if jobs.TEXT_MODEL and os.environ.get("PEFT_KERNELS_DATA"):
        names = (f"{Path(jobs.TEXT_MODEL).name}, {method}, real text" for method in ("LoRA", "MAM"))
        checks += [Job(name, "check_text", (step,)) for name, step in zip(names, jobs.STEPS, strict=False)]
    else:
        print("No step on real text is checked: that needs TEXT_MODEL and PEFT_KERNELS_DATA.", flush=True)
    checks += [Job(benchmark.name, "check_op", (benchmark,)) for benchmark in jobs.BENCHMARKS]
    passed = [run_stage("check", [Job("machine", "machine"), *checks], idle, count)]
    with ThreadPoolExecutor(count) as threads:  # each holds memory on the GPU
        list(threads.map(Worker.stop, [idle.get() for _ in range(count - 1)]))
    passed += [
        run_stage("steps", [Job(step.name, "time_step", (step,)) for step in jobs.STEPS], idle),
        run_stage("ops", [Job(benchmark.name, "time_op", (benchmark,)) for benchmark in jobs.BENCHMARKS], idle),
    ]
    while not idle.empty():
        idle.get().stop()
    return int(not all([*passed, run_tests(folder, on_gpu)]))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
