"""Writes docs/commands.md, from the commands themselves. `make docs` runs it."""

import inspect
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from profd.cli._main import profctl
from profd.daemon.main import main as profd

INTRODUCTION = """\
# Commands

<!-- `make docs` writes this page from the commands' own help. -->

Each command also takes `-h` or `--help`. A default is in square brackets.
[The shell](api.md#the-shell) covers completion, pipes and exit statuses.
"""


def every_command() -> Iterator[click.Context]:
    """A context for each command and subcommand, of profctl and of profd."""

    def walk(context: click.Context) -> Iterator[click.Context]:
        yield context
        if isinstance(group := context.command, click.Group):
            for name in group.list_commands(context):
                yield from walk(click.Context(group.get_command(context, name), context, name))

    yield from walk(click.Context(profctl, info_name="profctl"))
    yield from walk(click.Context(profd, info_name="profd"))


def name_of(context: click.Context) -> str:
    return f"{name_of(context.parent)} {context.info_name}" if context.parent else context.info_name


def options_of(command: click.Command) -> list[click.Option]:
    return [p for p in command.params if isinstance(p, click.Option) and not p.hidden]


def arguments_of(command: click.Command) -> list[str]:
    return [
        (p.metavar or p.name.upper()).join(("", "") if p.required else "[]")
        for p in command.params
        if isinstance(p, click.Argument)
    ]


def help_of(command: click.Command) -> tuple[str, str]:
    """Its description, and its examples."""
    text, _, examples = inspect.cleandoc(command.help or "").partition("\b\nExample:\n")
    return text.replace("\b\n", "").strip(), textwrap.dedent(examples).strip()


def value_of(option: click.Option) -> str:
    if option.is_flag:
        return ""
    return "|".join(getattr(option.type, "choices", ())) or option.metavar or "N"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _section(context: click.Context) -> Iterator[str]:
    command, name = context.command, name_of(context)
    text, examples = help_of(command)
    options = options_of(command)
    usage = [name, *["[OPTIONS]"] * bool(options), *arguments_of(command)]
    usage += ["COMMAND"] * isinstance(command, click.Group)
    yield f"\n## {name}\n\n`{' '.join(usage)}`\n\n{text}\n\n```sh no-run\n{examples}\n```"
    if options:
        yield "\n| Option | Effect |\n|---|---|"
    for option in options:
        spelling = f"{', '.join(option.opts + option.secondary_opts)} {value_of(option)}".strip()
        yield _row(f"`{spelling}`", option.help or "")


def render() -> str:
    contexts = list(every_command())
    lines = [INTRODUCTION, "| Command | Job |", "|---|---|"]
    for context in contexts:
        name, summary = name_of(context), help_of(context.command)[0].split("\n\n")[0]
        lines.append(_row(f"[`{name}`](#{name.replace(' ', '-')})", " ".join(summary.split())))
    return "\n".join([*lines, *(line for context in contexts for line in _section(context))]) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render())
