"""Makes one file of a page's sections, styles, scripts and data. It can load nothing else."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any


def render(name: str, scripts: Sequence[str], data: dict[str, Any], trace: bytes = b"") -> str:
    """In page/, NAME.html has the sections, and NAME.js fills them with the help of `scripts`."""
    script = "\n".join(_asset(f"{each}.js") for each in ("page", "frame", *scripts, name))
    # All data enters the page as base64, so no name can be mistaken for markup.
    return Template(_asset("frame.html")).substitute(
        style=_asset("report.css"),
        sections=_asset(f"{name}.html"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        report=_base64(gzip.compress(json.dumps(data).encode(), 4, mtime=0)),
        trace=_base64(trace),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("page").joinpath(name).read_text("utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
