"""Every code block of the README and the manual runs, and every relative link leads somewhere."""

import functools
import os
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from harness import manual

from peft_kernels.backends import tuning
from peft_kernels.models.spec.families import FAMILIES
from peft_kernels.models.tuners import TUNERS

ROOT = Path(__file__).resolve().parents[1]
README, *DOCS = PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        manual.shrink(name, folder := tmp_path_factory.mktemp("model"))
        return folder

    return folder_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current one. What a page tunes or registers is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "tuning.json"))
    tuners = list(TUNERS)
    with mock.patch.dict(FAMILIES):
        yield tmp_path
    TUNERS[:] = tuners
    tuning.table.cache_clear()


@pytest.mark.sample(4)
@pytest.mark.parametrize("page", [page for page in PAGES if manual.blocks(page)], ids=lambda page: page.stem)
def test_the_blocks_run(page, folder, tiny_model):
    text = page.read_text(encoding="utf-8")
    for name in (name for name in manual.MODELS if name in text):  # transformers takes a folder before the hub
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(tiny_model(name))
    for name in (name for name in manual.INPUTS if name in text):
        manual.INPUTS[name](folder / name)
    manual.run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_resolve(page):
    assert manual.broken_links(page) == []


def test_the_readme_links_to_every_page():
    assert set(DOCS) <= {file for _, file, _ in manual.links(README)}


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("```python\nn = 0\n```\n- a list\n  ```python\n  1 / n\n  ```", ZeroDivisionError, "division"),
        ("```sh\ntrue\nfalse | cat\n```", AssertionError, r"`false \| cat` exited with 1"),
        ("```sh\npeft-kernels check [--filter TEXT]\n```", AssertionError, "exited with 2"),
        ("```sh\npeft-kernels check \\\n  --rank 4\n```", AssertionError, "--rank 4` exited with 2"),
        ("```toml\n# run.toml\na = 1\n```\n```sh\ngrep a run.toml\ngrep b run.toml\n```", AssertionError, "`grep b"),
        ("```toml\n# run.toml\na =\n```", tomllib.TOMLDecodeError, "Invalid value"),
        ("```toml\na = 1\n```", AssertionError, "must name the file"),
        ("text\n\n```\nmake\n```", AssertionError, "page.md:3: only python"),
        ("text\n\n    make\n", AssertionError, "only python"),
    ],
    ids=["python", "bash", "synopsis", "continued", "toml", "bad toml", "nameless toml", "no language", "indented"],
)
def test_a_wrong_block_fails(folder, text, error, message):
    (page := folder / "page.md").write_text(text)
    with pytest.raises(error, match=message):
        manual.run(page)


def test_a_wrong_link_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# `pk.a_b`'s use\n# Twice\n# Twice\n[a](#pka_bs-use) [b](page.md#twice-1) [c](#twice-2) ![d](gone.svg)\n\n"
        "| [e](gone.md) |\n|---|\n"
    )
    assert manual.broken_links(page) == ["#twice-2", "gone.svg", "gone.md"]
