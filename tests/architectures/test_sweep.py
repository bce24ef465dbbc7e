"""Every architecture does what the manual's table says, with peft's results. `make test` takes a sample of them."""

import random
import subprocess

import pytest
from harness import architectures
from harness.tiers import quick

TABLE, SAMPLED = architectures.table(), 6
pytestmark = pytest.mark.filterwarnings("ignore")


def _sample():
    """Another at each commit, and the same in every process."""
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=architectures.PAGE.parent, capture_output=True, check=False)
    return random.Random(head.stdout).sample(sorted(TABLE), SAMPLED)


@pytest.mark.parametrize("model_type", quick(_sample(), TABLE))
def test_the_table_holds(model_type):
    assert architectures.row(model_type, TABLE[model_type][1]) == TABLE[model_type]


@pytest.mark.exhaustive
def test_no_architecture_is_missing():
    others = (pair for pair in architectures.candidates().items() if pair[0] not in TABLE)
    assert [model_type for model_type, task in others if architectures.works_under_peft(model_type, task)] == []


def test_nearly_all_text_architectures_are_covered():
    rows = [cells for cells in TABLE.values() if cells[1].startswith("text")]

    def share(holds):
        return sum(map(holds, rows)) / len(rows)

    assert len(rows) > 160
    assert share(lambda cells: cells[2] != "kept") >= 0.85
    assert share(lambda cells: cells[3] == "yes") >= 0.95
    assert share(lambda cells: cells[4:6] == ["yes", "yes"]) >= 0.75
