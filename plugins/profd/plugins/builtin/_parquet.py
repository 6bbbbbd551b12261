"""Writes one row for each span. docs/exporting.md lists the columns."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from profd.plugins.builtin._tracks import batches
from profd.trace import Trace
from profd.trace._model import Ints
from profd.trace._span_table import sorted_by_time, span_columns


def write(trace: Trace, destination: Path) -> None:
    spans, columns = sorted_by_time(trace, trace.rows()), span_columns(trace)
    texts = {
        name: pa.array(column.texts, pa.string())
        for name, column in columns.items()
        if column.texts is not None
    }

    def array(name: str, rows: Ints) -> Any:
        values = columns[name].values[rows]
        if name in texts:
            return texts[name].take(values)
        return pa.array(values, mask=values < 0 if columns[name].optional else None)

    def table(rows: Ints) -> Any:
        args = pa.array([trace.raw_args(row) or None for row in rows], pa.string())
        return pa.table({**{name: array(name, rows) for name in columns}, "args": args})

    # An open file, because pyarrow takes a name with a colon for a URI.
    with (
        destination.open("wb") as file,
        pq.ParquetWriter(file, table(spans[:0]).schema, compression="zstd") as writer,
    ):
        for batch in batches(len(spans)):
            writer.write_table(table(spans[batch]))
