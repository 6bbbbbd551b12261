"""Errors meant for users. Each message says what went wrong and what to try next."""

from profd.model._secrets import mask


class ProfdError(Exception):
    """The base of every error that profd raises on purpose."""

    def __str__(self) -> str:
        return mask(super().__str__())  # it may quote a job, a file or another program


class Invalid(ProfdError):
    """A bad option or argument."""


class NotFound(ProfdError):
    """No such process or capture."""


class NoAgent(ProfdError):
    """The process exists, but has no agent that can serve the request."""


class Busy(ProfdError):
    """The process, the capture or the daemon is occupied; the request may succeed later."""


class Denied(ProfdError):
    """The caller does not have permission."""


class Unreachable(ProfdError):
    """The daemon cannot be reached, or went away."""
