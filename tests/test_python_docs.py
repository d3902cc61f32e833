"""The Python reference runs, and leaves no public name out."""

import re

import lodtool
from tests.support import ROOT

REFERENCE = (ROOT / "docs" / "python.md").read_text()


def examples(text):
    return re.findall(r"```python\n(.*?)```", text, re.S)


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(REFERENCE)), {})
    query, _ = examples((ROOT / "docs" / "tables.md").read_text())
    exec(query, scope := {})
    assert sorted(scope["lengths"]) == [(0, 2), (1, 3)] and scope["frame"].shape == (20, 2)


def test_every_public_name_is_there():
    assert not [name for name in dir(lodtool) if not re.search(rf"`{name}\b", REFERENCE)]
