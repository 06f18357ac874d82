"""What can go wrong with a trace."""

from kernelkiln._errors import KilnError


class TraceError(KilnError):
    """A trace, schema or option that cannot be used."""


class NotATraceError(TraceError):
    """A file that holds no trace: refused when named, skipped when found in a folder."""


class NotApplicableError(TraceError):
    """A capture lacks what an analysis needs. The message becomes a note in the result."""
