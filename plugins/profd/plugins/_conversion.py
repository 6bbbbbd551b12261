"""A choice of converters and units, by name, in a form that can cross to another process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from profd.model import Invalid
from profd.plugins._catalog import usable
from profd.plugins._contract import TARGET_UNIT, Converter, describe
from profd.plugins._loader import load
from profd.plugins._options import Value, keywords, parse_spec

if TYPE_CHECKING:
    from profd.trace import Clocks


class Choice(Struct, frozen=True):
    """`backend` is None for the converter of every back end that has none of its own."""

    backend: str | None
    name: str
    options: dict[str, Value]


class Conversion(Struct, frozen=True, kw_only=True):
    """How to read the ticks of delegates. The default scales nanoseconds to milliseconds."""

    converters: tuple[Choice, ...] = ()
    source_unit: str = "ns"
    target_unit: str = "ms"
    clock_hz: float | None = None

    @classmethod
    def parse(
        cls,
        converters: Sequence[str] = (),
        source_unit: str = "ns",
        target_unit: str = "ms",
        clock_hz: float | None = None,
    ) -> Conversion:
        """From `[BACKEND=]NAME[:key=value,...]` and units. Raises Invalid if they cannot work."""
        choices: dict[str | None, Choice] = {}
        for spec in converters:
            head, options = parse_spec(spec)
            before, equals, name = head.rpartition("=")
            backend = before if equals else None
            if backend in choices:
                whom = "every back end" if backend is None else repr(backend)
                raise Invalid(f"Two converters are given for {whom}. Write BACKEND=NAME for each.")
            choices[backend] = Choice(backend, name, keywords(usable("converter", name), options))
        units = cls(source_unit=source_unit, target_unit=target_unit, clock_hz=clock_hz)
        if units != cls():
            units.clocks()
        return replace(units, converters=tuple(choices.values()))

    def clocks(self) -> Clocks:
        """For `profd.trace.load`. This imports the converters into the calling process."""
        from profd.trace import Clocks

        named = {c.backend: self._bind(c) for c in self.converters if c.backend is not None}
        default = next((self._bind(c) for c in self.converters if c.backend is None), None)
        return Clocks(default, named, self.source_unit, self.target_unit, self.clock_hz)

    def _bind(self, choice: Choice) -> Converter:
        converter = load("converter", choice.name)
        plugin = describe("converter", choice.name, converter)
        unit = {TARGET_UNIT: self.target_unit} if plugin.takes_target_unit else {}
        return partial(converter, **keywords(plugin, choice.options), **unit)
