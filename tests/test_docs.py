"""The manual is true. `python -m tests.test_docs` rewrites the command reference from `--help`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import lodtool
from lodtool import limits
from lodtool.cli.main import COMMANDS, cli

from .support import ROOT, run

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def command_reference():
    parent = click.Context(cli, info_name="lodtool", terminal_width=88, **cli.context_settings)
    text = "# Commands\n\nEach section is a `--help`. The [guide](guide.md) has what they share.\n"
    for name in COMMANDS:
        context = click.Context(cli.get_command(parent, name), parent, name)
        text += f"\n## {name}\n\n```\n{context.get_help()}\n```\n"
    return text


def test_the_command_reference_is_the_help():
    assert (DOCS / "commands.md").read_text() == command_reference()
    assert command_reference().count("Example") == len(COMMANDS)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/recovery.md"])
def test_console_examples_print_what_they_show(page, tmp_path):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(), re.S)
    examples = [one.split("\n", 1) for one in re.split(r"^\$ ", "".join(blocks), flags=re.M)[1:]]
    assert examples
    for command, shown in examples:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        printed = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, **streams
        ).stdout
        assert printed.split() == shown.split(), command
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_limits_are_stated():
    text = (DOCS / "formats.md").read_text()
    values = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    assert [value for value in values if f"| {value:,} " not in text] == []


def test_the_samples_are_what_their_script_makes(tmp_path):
    subprocess.run([sys.executable, ROOT / "sample_data/make.py", tmp_path], check=True)
    for made in tmp_path.iterdir():
        fresh, kept = (
            lodtool.validate(path)[0] for path in (made, ROOT / "sample_data" / made.name)
        )
        assert (fresh.records, fresh.totals) == (kept.records, kept.totals)


def test_version_completion_and_a_light_start():
    assert lodtool.__version__ in run("--version").out
    asking = {
        "_LODTOOL_COMPLETE": "bash_complete",
        "COMP_WORDS": "lodtool validate --fi",
        "COMP_CWORD": "2",
    }
    assert "--finite" in run(env=os.environ | asking).out
    for arguments in (["--help"], ["count", ROOT / "sample_data/images.recordio"]):
        loaded = run(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).err
        assert "click" in loaded and "numpy" not in loaded and " rich" not in loaded


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(command_reference())
