"""`triton.language.extra.libdevice` on the CPU: every name is our own inline math."""

import functools
from collections.abc import Iterable
from types import ModuleType

from kernelkiln.backends.cpu._vecmath._catalogue import FORMULAS, MACHINES
from kernelkiln.compiler._extern._names import BY_SYMBOL
from kernelkiln.compiler._extern._parity import call_symbol, stand_ins
from kernelkiln.compiler._extern._portable._catalogue import module_text, write
from kernelkiln.compiler._extern._store import stored


@functools.cache
def modules() -> dict[str, ModuleType]:
    return stand_ins(lambda form, *call: call_symbol(form.symbol, form, *call))


def libraries(symbols: Iterable[str], arch: str) -> dict[str, str]:
    """Scalar definitions of those symbols that are libdevice's: name -> path of LLVM text."""
    parts: dict[str, str] = {}
    for symbol in BY_SYMBOL.keys() & symbols:
        form = BY_SYMBOL[symbol]
        parts |= write(symbol, form, FORMULAS[form.name], MACHINES[arch], None)
    return {"__kiln": str(stored(module_text(parts), "libdevice.ll"))} if parts else {}
