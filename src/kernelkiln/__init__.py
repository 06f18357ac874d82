"""Write a Triton kernel once. Ship it as a wheel that starts at once and needs no compiler."""

from kernelkiln._errors import KilnError

__version__ = "0.1.0"
__all__ = ["KilnError", "__version__"]
