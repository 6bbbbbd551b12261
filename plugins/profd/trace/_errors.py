from profd.model import ProfdError


class TraceError(ProfdError):
    """A source that cannot be read as a trace."""


class NotATrace(TraceError):
    """A file of some other kind, which the reader of a folder passes over."""
