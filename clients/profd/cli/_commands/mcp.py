from __future__ import annotations

from importlib.util import find_spec

import click

from profd.model import ProfdError


@click.command("mcp")
def command() -> None:
    """Serve profd's answers to a coding assistant, over the Model Context Protocol.

    It speaks on stdin and stdout only, and can do what you can do with profctl.

    \b
    Example:
      profctl mcp
    """
    if find_spec("mcp") is None:
        raise ProfdError("This needs Python 3.11 or newer, and `pip install 'profd[mcp]'`.")
    from profd.cli._mcp.tools import server

    server.run("stdio")
