"""Settings that the daemon and its clients share, and how a client finds its daemon."""

from profd.config._directory import check_directory, make_directory
from profd.config._launch import daemon_is_up, ensure_daemon
from profd.config._quantities import parse_duration, parse_size
from profd.config._settings import Settings, load_settings

__all__ = [
    "Settings",
    "check_directory",
    "daemon_is_up",
    "ensure_daemon",
    "load_settings",
    "make_directory",
    "parse_duration",
    "parse_size",
]
