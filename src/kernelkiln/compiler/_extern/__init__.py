"""Device libraries: reading them, writing their stubs, and the math that all back ends share."""

from kernelkiln.compiler._extern._calls import check_calls
from kernelkiln.compiler._extern._prepare import Library, prepare

__all__ = ["Library", "check_calls", "prepare"]
