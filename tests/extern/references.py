"""What each libdevice function should give, from mpmath, SciPy and exact rational arithmetic.

Ordinary arguments go to mpmath. Zeros, infinities, NaN, poles and arguments outside the domain go
to NumPy or SciPy, which follow C there.
"""

import math
import operator
import re
import struct
from fractions import Fraction

import mpmath as mp
import numpy as np
from scipy import special

PRECISION = {"f32": (24, -126, 127), "f64": (53, -1022, 1023)}
_TO_INTEGER = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}


def rounded(exact, kind, mode="rn"):
    """A Fraction that is not zero as a float of this kind."""
    bits, lowest, highest = PRECISION[kind]
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    unit = Fraction(2) ** (max(exponent, lowest) - bits + 1)
    result = abs(_TO_INTEGER[mode](exact / unit)) * unit
    if result >= 2 ** (highest + 1):
        outward = mode in ("rn", "ru" if exact > 0 else "rd")
        result = math.inf if outward else (2**bits - 1) * 2 ** (highest - bits + 1)
    return float(result) if exact > 0 else -float(result)


def _root(x):
    """A square root so close that no rounding to 53 bits can tell; exact if the root is."""
    scaled = x * 4**1200
    whole = math.isqrt(scaled.numerator // scaled.denominator)
    return Fraction(2 * whole + (whole * whole != scaled), 2**1201)


def _fma(a, b, c):
    if isinstance(a, float) and math.isfinite(a) and math.isfinite(b) and not math.isfinite(c):
        return c
    return a * b + c


_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "fma": _fma,
    "sqrt": lambda x: np.sqrt(x) if isinstance(x, float) else _root(x),
    "rsqrt": lambda x: 1 / np.sqrt(x) if isinstance(x, float) else _root(1 / x),
    "double2float": lambda x: x,
    "fdim": lambda x, y: 0.0 if x <= y else x - y,
}


def _arithmetic(stem, mode, kind, arguments):
    operation = _ARITHMETIC[stem]
    plain = float(operation(*map(np.float64, arguments)))
    if not all(map(math.isfinite, arguments)) or (math.isnan(plain) and stem != "fma"):
        return plain
    if stem in ("div", "rcp", "rsqrt") and arguments[-1] == 0:
        return plain
    exact = operation(*map(Fraction, arguments))
    if exact:
        return rounded(exact, kind, mode)
    if mode == "rd" and stem in ("add", "sub", "fma"):  # a sum of opposites is then -0
        return -float(operation(*arguments[:-2], *(-x for x in arguments[-2:])))
    return plain


def _saturated(x, to_integer, bits, signed, source):
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    if math.isnan(x):
        return 0 if (source, bits) == ("f32", 32) else 2 ** (bits - 1)
    return min(max(x if math.isinf(x) else to_integer(x), low), high)


def _half_away(x):
    return int(math.copysign(math.floor(abs(Fraction(x)) + Fraction(1, 2)), x))


def _reinterpret(source, target):
    return lambda *values: struct.unpack(f"<{target}", struct.pack(f"<{source}", *values))[0]


def _low_24(x, signed):
    return (x + 2**23 * signed) % 2**24 - 2**23 * signed


def _byte_perm(low, high, selector):
    source = struct.pack("<ii", low, high)
    return int.from_bytes([source[selector >> shift & 7] for shift in (0, 4, 8, 12)], "little")


def _exponent(x, for_zero, for_infinity, for_nan):
    if x == 0 or not math.isfinite(x):
        return for_zero if x == 0 else for_infinity if math.isinf(x) else for_nan
    return math.frexp(x)[1] - 1


def _remainder(x, y):
    return math.nan if math.isinf(x) or y == 0 else math.remainder(x, y)


def _exact_functions(kind):
    """The functions with one right answer, for a first argument of this kind."""
    bits, signed = int(kind[1:]), kind[0] == "i"
    real = np.float32 if kind == "f32" else np.float64
    return {
        "abs": abs,
        **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "copysign")},
        "nearbyint": np.rint,
        "round": lambda x: math.copysign(_half_away(x), x) if math.isfinite(x) else x,
        "llrint": lambda x: _saturated(x, round, 64, True, kind),
        "llround": lambda x: _saturated(x, _half_away, 64, True, kind),
        "fmod": np.fmod,
        "remainder": _remainder,
        "nextafter": lambda x, y: y if x == y else np.nextafter(real(x), real(y)),
        **dict.fromkeys(("ldexp", "scalbn"), lambda x, n: np.ldexp(real(x), np.int32(n))),
        "saturatef": lambda x: min(x, 1.0) if x > 0 else 0.0,
        "logb": lambda x: _exponent(x, -math.inf, math.inf, math.nan),
        "ilogb": lambda x: _exponent(x, -(2**31), 2**31 - 1, -(2**31)),
        "isnan": math.isnan,
        "isinf": math.isinf,
        "signbit": np.signbit,
        **dict.fromkeys(("finitef", "isfinited"), math.isfinite),
        **dict.fromkeys(("float_as_int", "float_as_uint"), _reinterpret("f", "i")),
        "int_as_float": _reinterpret("i", "f"),
        "uint_as_float": _reinterpret("I", "f"),
        "double_as_longlong": _reinterpret("d", "q"),
        "longlong_as_double": _reinterpret("q", "d"),
        "double2loint": _reinterpret("d", "ii"),
        "double2hiint": _reinterpret("d", "xxxxi"),
        "hiloint2double": lambda high, low: _reinterpret("ii", "d")(low, high),
        "clz": lambda x: bits - (x % 2**bits).bit_length(),
        "popc": lambda x: (x % 2**bits).bit_count(),
        "ffs": lambda x: (x & -x).bit_length(),
        "brev": lambda x: int(f"{x % 2**bits:0{bits}b}"[::-1], 2),
        "mulhi": lambda a, b: a * b >> bits,
        "mul24": lambda a, b: _low_24(a, signed) * _low_24(b, signed),
        "hadd": lambda a, b: (a + b) // 2,
        "rhadd": lambda a, b: (a + b + 1) // 2,
        "sad": lambda a, b, c: abs(a - b) + c,
        "byte_perm": _byte_perm,
    }


def exact(form):
    """The reference of a function that has exactly one right answer, or None."""
    stem, mode = re.fullmatch(r"(.*?)(?:_(r[nzdu]))?", form.name).groups()
    kind = form.arguments[0]
    if stem in _ARITHMETIC and (mode or stem in ("fma", "fdim")):
        return lambda *arguments: _arithmetic(stem, mode or "rn", form.result, arguments)
    if mode and kind[0] != "f":
        return lambda n: rounded(Fraction(n), form.result, mode) if n else 0.0
    if mode:
        bits, signed = int(form.result[1:]), "2u" not in stem
        return lambda x: _saturated(x, _TO_INTEGER[mode], bits, signed, kind)
    return _exact_functions(kind).get(form.name)


def _erfcinv(y):
    if not 0 < y < 2:
        raise ValueError
    if y >= 1:
        return -_erfcinv(2 - y) if y > 1 else mp.mpf(0)
    x = mp.mpf(special.erfcinv(max(float(y), 1e-320)))
    for _ in range(6):
        tail = mp.erfc(x)
        x += mp.log(tail / y) * tail * mp.exp(x * x) * mp.sqrt(mp.pi) / 2
    return x


def _erfinv(x):
    return x * mp.sqrt(mp.pi) / 2 if abs(x) < 1e-12 else _erfcinv(1 - x)


def _erfc(x):
    return mp.erfc(max(min(x, 100), -100))


def _erfcx(x):
    return (
        1 / (x * mp.sqrt(mp.pi)) if x > 1e12 else mp.exp(max(x, -100) ** 2) * mp.erfc(max(x, -100))
    )


def _norm(*parts):
    return mp.sqrt(sum(part * part for part in parts))


def _c_norm(*parts):
    return np.float64(math.hypot(*parts))


def _half_turns(function, at_integers):
    """For a special argument alone."""
    return lambda x: math.nan if not math.isfinite(x) else at_integers(x) if x else function(x)


def _bessel(function, limit):
    """SciPy gives NaN at infinity, where C gives the limit."""
    return lambda *a: limit(*a) if math.isinf(a[-1]) else function(*a)


def _y_limit(*arguments):
    return 0.0 if arguments[-1] > 0 else math.nan


def _order(function):
    return lambda n, x: math.nan if n < 0 else function(int(n), x)


# name: (mpmath's function, the one for special arguments)
APPROXIMATE = {
    **{
        name: (getattr(mp, name), getattr(np, name))
        for name in "sqrt exp expm1 log log10 log1p sin cos tan sinh cosh tanh".split()  # noqa: SIM905
    },
    **{
        f"a{name}": (getattr(mp, f"a{name}"), getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    "rsqrt": (lambda x: 1 / mp.sqrt(x), lambda x: 1 / np.sqrt(x)),
    "cbrt": (lambda x: mp.sign(x) * mp.cbrt(abs(x)), np.cbrt),
    "rcbrt": (lambda x: mp.sign(x) / mp.cbrt(abs(x)), lambda x: 1 / np.cbrt(x)),
    "exp2": (lambda x: 2**x, np.exp2),
    "exp10": (lambda x: 10**x, special.exp10),
    "log2": (lambda x: mp.log(x, 2), np.log2),
    "pow": (operator.pow, np.float_power),
    "sinpi": (mp.sinpi, _half_turns(np.sin, lambda x: math.copysign(0, x))),
    "cospi": (mp.cospi, _half_turns(np.cos, lambda x: 0.0)),
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), (_norm, _c_norm)),
    **dict.fromkeys(
        ("rhypot", "rnorm3d", "rnorm4d"), (lambda *a: 1 / _norm(*a), lambda *a: 1 / _c_norm(*a))
    ),
    "erf": (lambda x: mp.erf(max(min(x, 100), -100)), special.erf),
    "erfc": (_erfc, special.erfc),
    "erfcx": (_erfcx, special.erfcx),
    "erfinv": (_erfinv, lambda x: np.copysign(special.erfinv(x), x)),
    "erfcinv": (_erfcinv, special.erfcinv),
    "normcdf": (lambda x: _erfc(-x / mp.sqrt(2)) / 2, special.ndtr),
    "normcdfinv": (lambda p: -mp.sqrt(2) * _erfcinv(2 * p), special.ndtri),
    "lgamma": (lambda x: mp.loggamma(x).real, lambda x: abs(special.gammaln(x))),
    "tgamma": (mp.gamma, lambda x: 1 / x if x == 0 else math.inf if x > 0 else math.nan),
    "j0": (mp.j0, _bessel(special.j0, lambda x: 0.0)),
    "j1": (mp.j1, _bessel(special.j1, lambda x: 0.0)),
    "y0": (lambda x: mp.bessely(0, x), _bessel(special.y0, _y_limit)),
    "y1": (lambda x: mp.bessely(1, x), _bessel(special.y1, _y_limit)),
    "jn": (_order(mp.besselj), _order(_bessel(special.jv, lambda n, x: 0.0))),
    "yn": (_order(mp.bessely), _order(_bessel(special.yn, _y_limit))),
    "cyl_bessel_i0": (lambda x: mp.besseli(0, abs(x)), _bessel(special.i0, abs)),
    "cyl_bessel_i1": (lambda x: mp.sign(x) * mp.besseli(1, abs(x)), lambda x: x),
    "divide": (operator.truediv, np.divide),
    "rcp64h": (lambda x: 1 / x, lambda x: 1 / x),
}


def approximate(form):
    """The reference of any other function. It gives a float for a special result, else an mpf."""
    precise, plain = APPROXIMATE[re.sub(r"^fast_(.*)f$", r"\1", form.name)]

    def reference(*arguments):
        reals = [x for x in arguments if isinstance(x, float)]
        if all(math.isfinite(x) and x for x in reals):
            try:
                result = precise(*map(mp.mpf, arguments))
            except (ValueError, ZeroDivisionError):
                result = None
            if isinstance(result, mp.mpf) and result and mp.isfinite(result):
                return result
        return float(plain(*map(np.float64, arguments)))

    return reference
