"""The manual's commands and examples work."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from hitfinder import __version__
from hitfinder.cli import create_application

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_and_the_python_examples_run(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(*command):
        options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
        result = subprocess.run(command, capture_output=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run("sh", "-ec", "".join(read_code_blocks(ROOT / "docs/tutorial.md", "sh")))
    assert all((tmp_path / name).stat().st_size for name in ("out/hits.lst", "why.png"))
    python = read_code_blocks(ROOT / "docs/python.md", "python")
    readme = ["frame = frames[2]\n", *read_code_blocks(ROOT / "README.md", "python")]
    kept = re.search(r"(\d+) kept", run(sys.executable, "-c", "".join(python + readme)))
    assert int(kept[1]) == pytest.approx(
        len((tmp_path / "out/hits.lst").read_text().split()) / 2, abs=5
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_that_a_page_shows_exists_with_its_flags(page):
    commands = typer.main.get_command(create_application()).commands
    text = page.read_text().replace("\\\n", " ")
    for name, rest in re.findall(
        r"(?m)(?:^\s*|`|\$ )hitfinder ([a-z]+)( -[^`\n]*| \S+ -[^`\n]*)", text
    ):
        assert name in commands
        known = {"--help"} | {o for p in commands[name].params for o in p.opts + p.secondary_opts}
        words = shlex.split(rest, comments=True)
        assert {word for word in words if re.fullmatch(r"--?[a-z-]+", word)} <= known, name + rest


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "tools/command_reference.py"))
    assert script["PAGE"].read_text() == script["render_page"](), "run tools/command_reference.py"


def test_every_command_has_an_example():
    for name, command in typer.main.get_command(create_application()).commands.items():
        assert f"Example: hitfinder {name}" in command.help


def test_the_version_is_the_same_everywhere():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == __version__
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
