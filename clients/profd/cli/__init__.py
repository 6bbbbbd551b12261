"""profctl. Each command is one module, imported only when it is used."""

from profd.cli._main import main

__all__ = ["main"]
