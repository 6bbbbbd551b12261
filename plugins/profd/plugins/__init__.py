"""The contracts of exporters and time converters, and the code that runs plugins safely.

Importing this package loads neither numpy nor any plugin. docs/exporting.md has the guide.
"""

from profd.plugins._catalog import installed as installed  # for profctl, and not public
from profd.plugins._contract import API_VERSION, Converter, Exporter
from profd.plugins._conversion import Conversion
from profd.plugins._export import ExportRequest, ExportResult, export
from profd.plugins._plan import plan_exports

__all__ = [
    "API_VERSION",
    "Conversion",
    "Converter",
    "ExportRequest",
    "ExportResult",
    "Exporter",
    "export",
    "plan_exports",
]
