"""Reads PyTorch profiler traces, says where the time went, and what to do about it."""

from kernelkiln.trace._errors import TraceError
from kernelkiln.trace._result import Result, Table
from kernelkiln.trace._trace import Trace, diff, load

__all__ = ["Result", "Table", "Trace", "TraceError", "diff", "load"]
