"""Turns `--export` and `-o` into requests, refusing bad ones before anything is recorded."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from profd.model import Invalid
from profd.plugins._catalog import inspect_entry, is_builtin, require_usable
from profd.plugins._contract import Plugin
from profd.plugins._export import STAGING_PREFIX, ExportRequest
from profd.plugins._loader import entry_points
from profd.plugins._options import parse_spec, typed_options

DEFAULT_FORMAT = "chrome"


def plan_exports(specs: Sequence[str], output: Path | None, stem: str) -> list[ExportRequest]:
    """Choose an exporter and a destination for each of `specs`, which are `NAME:key=value,...`.

    With no specs and no `output`, nothing is exported. Where `output` names no file, the file's
    name is `stem` and the format's suffix.
    """
    if not specs and output is None:
        return []
    try:
        return _plan(specs, output or Path(), stem)
    except OSError as error:
        raise Invalid(
            f"Cannot write {output or stem}: {error.strerror}. Choose another -o."
        ) from None


def plan_outputs(specs: Sequence[str], outputs: Sequence[Path], stem: str) -> list[ExportRequest]:
    """Of several outputs, a file has the format of its suffix, and a folder gets all of `specs`."""
    if len(outputs) < 2:
        return plan_exports(specs, next(iter(outputs), None), stem)
    requests: dict[Path, ExportRequest] = {}
    unused = set(specs)
    for output in outputs:
        own = specs
        if not os.path.isdir(output):
            [by_suffix] = plan_exports((), output, stem)
            own = [spec for spec in specs if parse_spec(spec)[0] == by_suffix.name]
        unused.difference_update(own)
        for request in plan_exports(own, output, stem):
            requests.setdefault(request.destination.resolve(), request)
    if unused:
        raise Invalid(f"No -o ends in a suffix of the format {min(unused)!r}. Add one that does.")
    return list(requests.values())


def _plan(specs: Sequence[str], output: Path, stem: str) -> list[ExportRequest]:
    into_folder = output.is_dir()
    chosen = [
        parse_spec(spec)
        for spec in specs or [DEFAULT_FORMAT if into_folder else _format_of(output)]
    ]
    plugins = [require_usable("exporter", name) for name, _ in chosen]
    if into_folder:
        destinations = [output / (stem.replace("/", "_") + p.suffixes[0]) for p in plugins]
    else:
        destinations = _destinations(output, plugins)
    requests: dict[Path, ExportRequest] = {}
    for (name, options), plugin, destination in zip(chosen, plugins, destinations, strict=True):
        request = ExportRequest(name, typed_options(plugin, options), destination)
        if requests.setdefault(destination, request) != request:
            raise Invalid(f"Two exports would both write {destination}. Run them one at a time.")
        check_writable(destination)
    return list(requests.values())


def _suffix_length(plugin: Plugin, output: Path) -> int:
    """The length of the plugin's longest suffix that `output` ends in, or 0."""
    name = output.name.lower()
    return max((len(s) for s in plugin.suffixes if name.endswith(s.lower())), default=0)


def _format_of(output: Path) -> str:
    entries = entry_points("exporter")
    plugins: list[Plugin] = []
    # Built-in formats first: installing a plugin must not change what `-o x.json` means.
    for builtin in (True, False):
        plugins += [inspect_entry("exporter", e) for e in entries if is_builtin(e) == builtin]
        if best := max((_suffix_length(plugin, output) for plugin in plugins), default=0):
            names = [plugin.name for plugin in plugins if _suffix_length(plugin, output) == best]
            if len(names) > 1:
                raise Invalid(f"{' and '.join(names)} all write files like {output}. Name one.")
            return names[0]
    for plugin in plugins:
        if plugin.problem and output.suffix == f".{plugin.name}":
            return plugin.name  # so that the user is told why it is broken
    known = ", ".join(suffix for plugin in plugins for suffix in plugin.suffixes)
    raise Invalid(
        f"Cannot tell the format from the name {output}. End it in one of {known}, name a format, "
        "or give a folder that exists."
    )


def _destinations(output: Path, plugins: list[Plugin]) -> list[Path]:
    """A single format writes `output` itself. With several, each gives it its own suffix."""
    if len({plugin.name for plugin in plugins}) == 1:
        return [output] * len(plugins)
    best = max(_suffix_length(plugin, output) for plugin in plugins)
    stem = output.name[: len(output.name) - best]
    return [
        output
        if best and _suffix_length(p, output) == best
        else output.with_name(stem + p.suffixes[0])
        for p in plugins
    ]


def check_writable(destination: Path) -> None:
    folder = destination.parent
    if not folder.is_dir():
        raise Invalid(f"Cannot write {destination}: there is no folder {folder}. Create it first.")
    if destination.exists() and not destination.is_file():
        raise Invalid(f"Cannot write {destination}: it is not a regular file. Choose another -o.")
    # Try a real write: permission bits say nothing about read-only mounts, quotas or root.
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
        Path(staging, destination.name).touch()
    if destination.exists():
        destination.open("ab").close()
