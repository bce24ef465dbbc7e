"""Each study's table: for each row, the trials of each column. A trial that several tables have runs once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from trials import Trial

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
ROBERTA, DISTILGPT2 = "FacebookAI/roberta-base", "distilbert/distilgpt2"
TASKS = {"Banking77, accuracy": "banking", "NCBI, F1": "ncbi"}
WHOLE: dict[str, Any] = {"dtype": "float32"}  # for runs that train every weight
Cell = list[list[Trial]]  # for each seed, the trials whose scores are averaged


class Study(NamedTuple):
    heading: str  # of the first column
    rows: dict[str, dict[str, Cell]]
    paired: bool = True  # whether each score is also given as its difference from the first row's
    also: tuple[str, ...] = ()  # other figures of the first column's results
    tasks: tuple[str, ...] = ()  # the names of that column's scores, to show each one's mean

    @property
    def trials(self) -> list[Trial]:
        return [one for row in self.rows.values() for cell in row.values() for own in cell for one in own]


def trial(method: str, *data: str, seed: int = 0, model: str = MINILM, split: str = "test", **options: Any) -> Trial:
    return {"model": model, "method": method, "data": list(data), "split": split, "seed": seed, **options}


def seeds(count: int, method: str, *data: str, **options: Any) -> Cell:
    return [[trial(method, *data, seed=seed, **options)] for seed in range(count)]


def _named(methods: Iterable[str]) -> Iterable[tuple[str, str]]:
    return ((f"`{method}`", method) for method in methods)


def budget() -> Study:
    methods = "mam", "parallel:rank=48", "sequential:rank=48", "lora:rank=24", "prefix:length=48"
    rows = {name: {title: seeds(3, method, task) for title, task in TASKS.items()} for name, method in _named(methods)}
    return Study("`--method`", rows, also=("parameters",))


def tiny() -> Study:
    methods = "multi-head:rank=5", "prefix:length=5", "parallel:rank=5,site=attention", "parallel:rank=5"
    rows = {name: {"NCBI, F1": seeds(3, method, "ncbi")} for name, method in _named(methods)}
    return Study("`--method`", rows, also=("parameters",))


def scale() -> Study:
    """At one rate for all tensors, as in the paper."""
    rows = {
        f"{scale}": {"NCBI, F1": seeds(3, f"parallel:rank=48,scale={scale}", "ncbi", learning_rate=1e-3)}
        for scale in (1, 4)
    }
    return Study("Scale", rows | {"1, at the default rates": {"NCBI, F1": seeds(3, "parallel:rank=48", "ncbi")}})


def start() -> Study:
    prefix = "delta:form=prefix,insertion=parallel,site=head,composition=gated,rank=16,hidden=256"
    tokens = "+".join(map(str, range(2000, 2016)))  # common words in both vocabularies
    starts = {"Gate near zero": prefix, "Random": f"{prefix},init=bert", "Real tokens": f"{prefix},tokens={tokens}"}
    text = {"model": DISTILGPT2, "split": "dev", "max_steps": 60, "batch_size": 16}
    rows = {
        name: {
            "E2E, perplexity": seeds(3, method, "e2e", **text),
            "Banking77, accuracy": seeds(3, method, "banking", split="dev", max_steps=200),
            "NCBI, F1": seeds(3, method, "ncbi", split="dev", max_steps=200),
        }
        for name, method in starts.items()
    }
    return Study("Start", rows, also=("first loss",))


def stability() -> Study:
    """The corners of the range of sizes. Chance is 1.3%."""
    both = (
        "mam:prefix_length=200,rank=512,scale=4,prefix_hidden=800",
        "lora:rank=512,scale=4,site=all",
        "houlsby:rank=512",
    )
    methods = (
        *both, "mam:prefix_length=4,rank=4,scale=4", "pfeiffer:rank=512", "lora:rank=4,scale=4",
        "multi-head:rank=512", "multi-head:rank=4", "prefix:length=200,hidden=800", "prefix:length=200,hidden=none",
        "prefix:length=4",
    )  # fmt: skip
    short = {"split": "dev", "max_steps": 100, "batch_size": 16}
    rows = {name: {"DistilBERT": seeds(1, own, "banking", model=DISTILBERT, **short)} for name, own in _named(methods)}
    for name, own in _named(both):
        rows[name]["RoBERTa-base"] = seeds(1, own, "banking", model=ROBERTA, **short)
        rows[name]["DistilGPT2, perplexity"] = seeds(1, own, "e2e", model=DISTILGPT2, **short)
        rows[name]["DistilBERT, all at 1e-3"] = seeds(1, own, "banking", model=DISTILBERT, learning_rate=1e-3, **short)
    return Study("`--method`", rows, paired=False)


def words() -> Study:
    options: dict[str, dict[str, Any]] = {
        "None": {},
        "From their pieces, distilled": {"vocab": True, "distill": True},
        "From their pieces": {"words": "--init pieces"},
        "From aligned vectors": {"vocab": True},
    }
    rows = {name: {"NCBI, F1": seeds(3, "mam", "ncbi", **own)} for name, own in options.items()}
    return Study("New words", rows, also=("tokens",))


def noise() -> Study:
    sets = {"Verses, accuracy": ("poems", 4), "Banking77 from 770 rows, accuracy": ("banking:770", 5)}
    rows = {
        name: {title: seeds(10, "full", task, epochs=epochs, **WHOLE, **own) for title, (task, epochs) in sets.items()}
        for name, own in (("None", dict[str, Any]()), ("0.15", {"noisytune": 0.15}))
    }
    return Study("Strength", rows)


def _many_tasks(count: int, shared_epochs: int) -> Study:
    """At a temperature of 1, a shared model sees each row once an epoch, as the task's own model does."""
    tasks, options = ("banking:1000", "snli:1500", "poems"), WHOLE | {"epochs": shared_epochs, "temperature": 1.0}
    shared = {"One model": "full", "One model with HyperGrid": "hypergrid"}
    cells = {name: seeds(count, method, *tasks, **options) for name, method in shared.items()}
    own = [[trial("full", task, seed=seed, epochs=10, **WHOLE) for task in tasks] for seed in range(count)]
    rows = {name: {"Mean accuracy": cell} for name, cell in (cells | {"A model for each task": own}).items()}
    return Study("", rows, also=("last loss", "gate difference"), tasks=("Banking77", "SNLI", "Verses"))


def hypergrid() -> Study:
    return _many_tasks(3, shared_epochs=10)


def converged() -> Study:
    return _many_tasks(1, shared_epochs=20)


STUDIES = {own.__name__: own for own in (budget, tiny, scale, start, stability, words, noise, hypergrid, converged)}
