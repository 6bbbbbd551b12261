"""Refuses a command line on which an option's second value would silently replace its first."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

import click


def refuse_repeats(command: click.Command, arguments: Sequence[str], parent: click.Context) -> None:
    """It parses them once more, as if every option could be repeated."""
    if parent.resilient_parsing:  # for the shell's completion
        return
    single = {
        param: copy(param)
        for param in command.params
        if isinstance(param, click.Option) and not (param.multiple or param.is_flag)
    }
    for option in single.values():
        option.multiple = True
    lenient = copy(command)
    lenient.params = [single.get(param, param) for param in command.params]  # type: ignore[call-overload]
    given = {}
    with suppress(click.UsageError):  # the real parse reports it
        context = click.Context(lenient, parent, **command.context_settings)
        given = lenient.make_parser(context).parse_args(list(arguments))[0]
    for option in single:
        if len(values := list(dict.fromkeys(given.get(option.name or "", ())))) > 1:
            raise click.UsageError(
                f"{max(option.opts, key=len)} is given as both {values[0][:100]!r} and "
                f"{values[1][:100]!r}, and takes one value. Give it once."
            )


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        refuse_repeats(self, args, ctx)
        return super().parse_args(ctx, args)
