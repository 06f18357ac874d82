/* Python numbers, checked and packed at the width that the kernel declares. */
#include "launcher.h"

#include <string.h>

/* Round a double to the nearest 16-bit float, ties to even, in one step. */
static uint64_t narrow(double value, int fraction_bits) {
  const int exponent_bits = 15 - fraction_bits, bias = (1 << (exponent_bits - 1)) - 1;
  const uint64_t infinity = ((1ull << exponent_bits) - 1) << fraction_bits;
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint64_t sign = bits >> 63 << 15, significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
  if (value != value) return sign | infinity | 1ull << (fraction_bits - 1);
  int exponent = (int)(bits >> 52 & 0x7FF) - 1023 + bias, dropped = 52 - fraction_bits;
  if (exponent < 1) {
    dropped += 1 - exponent;
    exponent = 1;
  }
  if (dropped > 54) return sign;
  uint64_t kept = significand >> dropped, rest = significand - (kept << dropped);
  uint64_t half = 1ull << (dropped - 1);
  kept += rest > half || (rest == half && kept & 1);
  /* The hidden bit in `kept` adds one to the exponent, and so does a carry from rounding. */
  uint64_t magnitude = ((uint64_t)(exponent - 1) << fraction_bits) + kept;
  return sign | (magnitude < infinity ? magnitude : infinity);
}

static int read_float(PyObject *object, int code, int bits, kk_argument *out) {
  double value = PyFloat_AsDouble(object);
  if (value == -1.0 && PyErr_Occurred()) return -1;
  float single = (float)value;
  out->cell = 0;
  if (bits == 16) out->cell = narrow(value, code == DL_BFLOAT ? 7 : 10);
  else if (bits == 32) memcpy(&out->cell, &single, sizeof single);
  else memcpy(&out->cell, &value, sizeof value);
  return 0;
}

static int read_integer(PyObject *object, int code, int bits, kk_argument *out,
                        kk_refusal *refusal) {
  int overflow;
  int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (value == -1 && PyErr_Occurred()) return -1;
  if (overflow > 0 && code == DL_UINT && bits == 64) {
    PyObject *exact = PyNumber_Index(object);
    if (!exact) return -1;
    out->cell = PyLong_AsUnsignedLongLong(exact);
    Py_DECREF(exact);
    out->integer = INT64_MIN; /* which expressions refuse as out of their range */
    return PyErr_Occurred() ? -1 : 0;
  }
  int fits;
  if (code == DL_BOOL) fits = value == 0 || value == 1;
  else if (code == DL_UINT) fits = value >= 0 && (bits == 64 || value >> bits == 0);
  else fits = value >> (bits - 1) == 0 || value >> (bits - 1) == -1;
  if (overflow || !fits) return kk_refuse(refusal, "range", 0, 0);
  out->cell = (uint64_t)(out->integer = value);
  return 0;
}

int kk_read_scalar(PyObject *object, kk_type type, kk_argument *out, kk_refusal *refusal) {
  int code = type.dtype >> 8, bits = type.dtype & 0xFF;
  /* A one-element tensor converts to a number, but in this place it is a misplaced argument. */
  if (!PyLong_CheckExact(object) && !PyFloat_CheckExact(object) && !PyBool_Check(object) &&
      PyObject_HasAttrString(object, "__dlpack__"))
    return kk_refuse(refusal, "scalar", 0, 0);
  int failed = code == DL_FLOAT || code == DL_BFLOAT
                   ? read_float(object, code, bits, out)
                   : read_integer(object, code, bits, out, refusal);
  if (!failed || refusal->reason) return failed;
  int too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
  if (!too_large && !PyErr_ExceptionMatches(PyExc_TypeError)) return -1;
  PyErr_Clear();
  return kk_refuse(refusal, too_large ? "range" : "scalar", 0, 0);
}
