"""Write docs/commands.md from the commands' own help: `python tools/command_reference.py`."""

import inspect
from pathlib import Path

import typer

from hitfinder.cli import create_application

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"
PAGE_HEADER = """\
# Commands

`tools/command_reference.py` writes this page from `hitfinder COMMAND --help`.
[configs/hitfinder.toml](../configs/hitfinder.toml) lists every setting of `--config`, and
[the output directory](outputs.md#exit-codes) the exit codes. `hitfinder --install-completion` sets
up your shell, and `hitfinder --version` prints the version.
"""


def format_parameter_row(parameter):
    """Return the Markdown table row that describes the Click `parameter`."""
    names = ", ".join(f"`{name}`" for name in parameter.opts + parameter.secondary_opts)
    if parameter.param_type_name == "argument":
        names = names.upper()
    default, text = parameter.default, parameter.help or ""
    if parameter.required:
        text += " Required."
    elif default is not None and default is not False:
        default_text = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text += f" Default: `{default_text}`."
    return f"| {names} | {text.strip().replace('|', 'or')} |"


def render_page():
    """Return the Markdown text of docs/commands.md."""
    lines = [PAGE_HEADER]
    for name, command in typer.main.get_command(create_application()).commands.items():
        text, _, example = inspect.cleandoc(command.help).partition("Example: ")
        lines += [f"## {name}\n", f"{text.strip()}\n", f"```sh\n{example}\n```\n"]
        lines += [
            "| Argument | Meaning |",
            "|---|---|",
            *map(format_parameter_row, command.params),
            "",
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page())
