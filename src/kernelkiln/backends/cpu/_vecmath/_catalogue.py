"""The formula behind each libdevice name on the CPU."""

from kernelkiln.backends.cpu._vecmath import (
    _bessel,
    _error_function,
    _exponential,
    _gamma,
    _logarithm,
    _trigonometric,
)
from kernelkiln.compiler._extern._portable import _recurrences
from kernelkiln.compiler._extern._portable._catalogue import EXACT, Formula, as_double
from kernelkiln.compiler._extern._portable._emit import Machine, Value, in_parts

MACHINES = {
    "x86_64-v1": Machine(fma=False, rounds=False),
    "x86_64-v3": Machine(register_bits=256),
    "x86_64-v4": Machine(register_bits=512),
    "aarch64": Machine(),
}


def _long(formula: Formula) -> Formula:
    """Compute in doubles, a register at a time: unrolled, it would take seconds to compile."""

    def looped(*values: Value) -> Value:
        lanes = values[0].machine.register_bits // 64
        return in_parts(lambda *parts: (as_double(formula)(*parts),), lanes, *values)[0]

    return looped


def _pow(x: Value, y: Value) -> Value:
    formula: Formula = _logarithm.pow if y.kind == x.kind else _logarithm.powi
    lanes = x.machine.register_bits // 32
    return in_parts(lambda *parts: (formula(*parts),), lanes, x, y)[0]


_ACCURATE: dict[str, Formula] = {
    "exp": _exponential.exp,
    "exp2": _exponential.exp2,
    "exp10": _exponential.exp10,
    "expm1": _exponential.expm1,
    "sinh": _exponential.sinh,
    "cosh": _exponential.cosh,
    "tanh": _exponential.tanh,
    "log": _logarithm.log,
    "log2": _logarithm.log2,
    "log10": _logarithm.log10,
    "log1p": _logarithm.log1p,
    "asinh": _logarithm.asinh,
    "acosh": _logarithm.acosh,
    "atanh": _logarithm.atanh,
    "pow": _pow,
    "rsqrt": _logarithm.rsqrt,
    "cbrt": _long(_logarithm.cbrt),
    "rcbrt": _long(lambda x: 1 / _logarithm.cbrt(x)),
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), _logarithm.norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), _logarithm.reciprocal_norm),
    "sin": _trigonometric.sin,
    "cos": _trigonometric.cos,
    "tan": _trigonometric.tan,
    "sinpi": _trigonometric.sinpi,
    "cospi": _trigonometric.cospi,
    "asin": _trigonometric.asin,
    "acos": _trigonometric.acos,
    "atan": _trigonometric.atan,
    "atan2": _trigonometric.atan2,
    "erf": _error_function.erf,
    "erfc": _long(_error_function.erfc),
    "erfcx": _long(_error_function.erfcx),
    "erfinv": _long(_error_function.erfinv),
    "erfcinv": _long(_error_function.erfcinv),
    "normcdf": _long(_error_function.normcdf),
    "normcdfinv": _long(_error_function.normcdfinv),
    "lgamma": _long(_gamma.lgamma),
    "tgamma": _long(_gamma.tgamma),
    "j0": _long(_bessel.j0),
    "j1": _long(_bessel.j1),
    "y0": _long(_bessel.y0),
    "y1": _long(_bessel.y1),
    "jn": _long(lambda n, x: _recurrences.jn(n, x, _bessel.j0(x), _bessel.j1(abs(x)))),
    "yn": _long(lambda n, x: _recurrences.yn(n, x, _bessel.y0(x), _bessel.y1(x))),
    "cyl_bessel_i0": _long(_bessel.i0),
    "cyl_bessel_i1": _long(_bessel.i1),
}

# A CPU has no rough instructions worth the loss, so the fast names get the accurate functions.
_FAST = ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10", "pow")

FORMULAS: dict[str, Formula] = {
    **EXACT,
    **_ACCURATE,
    **{f"fast_{name}f": _ACCURATE[name] for name in _FAST},
    "fast_dividef": lambda x, y: x / y,
}
