"""A study's table, with 95% intervals over its seeds."""

import statistics
from collections.abc import Mapping, Sequence

from plans import Cell, Study
from scipy import stats
from trials import Result, key_of

Results = Mapping[str, Result]


def with_interval(values: Sequence[float], sign: str = "") -> str:
    """By Student's t."""
    mean = f"{statistics.fmean(values):{sign}z.1f}".replace("-", "−")
    if len(values) < 2:
        return mean
    return f"{mean} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def _found(cell: Cell, results: Results) -> list[list[Result]]:
    """Of the seeds before the first that is not done."""
    done = [all(key_of(trial) in results for trial in trials) for trials in cell]
    return [[results[key_of(trial)] for trial in trials] for trials in cell[: [*done, False].index(False)]]


def _scores(cell: Cell, results: Results) -> list[float]:
    """For each seed, the mean over the tasks; none if a run diverged."""
    seeds = _found(cell, results)
    if any("diverged" in one for own in seeds for one in own):
        return []
    return [statistics.fmean(score for one in own for score in one["scores"]) for own in seeds]


def _score(cell: Cell, results: Results) -> str:
    seeds = _found(cell, results)
    if stopped := [one["diverged"] for own in seeds for one in own if "diverged" in one]:
        return f"diverged by step {max(stopped)}"
    if not seeds:
        return "not run" if cell else ""
    return with_interval(_scores(cell, results)) + f" ({len(seeds)} of {len(cell)} seeds)" * (len(seeds) < len(cell))


def _figure(cell: Cell, results: Results, name: str) -> str:
    values = [one[name] for own in _found(cell, results) for one in own if name in one]
    if not values:
        return ""
    return f"{statistics.fmean(values):,.0f}" if isinstance(values[0], int) else f"{statistics.fmean(values):.3g}"


def _by_task(cell: Cell, results: Results, count: int) -> list[str]:
    seeds = [[score for one in own for score in one.get("scores", ())] for own in _found(cell, results)]
    return [f"{statistics.fmean(own):.1f}" for own in zip(*seeds, strict=False)] or [""] * count


def table(study: Study, results: Results) -> str:
    first = next(iter(study.rows.values()))
    columns = list(dict.fromkeys(title for row in study.rows.values() for title in row))
    header = [study.heading, *(name.capitalize() for name in study.also), *study.tasks]
    header += [title for column in columns for title in [column, *["Difference"] * study.paired]]
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, row in study.rows.items():
        lines.append([name, *(_figure(row.get(columns[0], []), results, own) for own in study.also)])
        lines[-1] += _by_task(row[columns[0]], results, len(study.tasks)) if study.tasks else []
        for column in columns:
            lines[-1].append(_score(cell := row.get(column, []), results))
            if study.paired:
                pairs = zip(_scores(cell, results), _scores(first[column], results), strict=False)
                gaps = [own - theirs for own, theirs in pairs if row is not first]
                lines[-1].append(with_interval(gaps, "+") if gaps else "")
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
