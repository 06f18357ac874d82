"""The scalar types that cross between a kernel and a device library, in each spelling."""

TRITON_NAMES = {
    "f16": "fp16",
    "b16": "bf16",
    "f32": "fp32",
    "f64": "fp64",
    "i1": "int1",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
