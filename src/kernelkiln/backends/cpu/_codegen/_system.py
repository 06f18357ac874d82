"""The two things that a kernel asks of its machine directly, having no C library to ask.

They are machine code, not inline assembly: llvmlite has an assembler only for the host.
"""

from kernelkiln.backends.cpu._codegen._builder import Builder, Reg, constant

_WRITE = {
    # mov eax, 1; syscall; ret
    "x86_64": "b801000000 0f05 c3",
    # mov x8, #64; svc #0; ret
    "aarch64": "080880d2 010000d4 c0035fd6",
}
# push rbx; mov eax, 7; mov ecx, 1; cpuid; pop rbx; ret
_EXTENDED_FEATURES = "53 b807000000 b901000000 0fa2 5b c3"
_AVX512_BF16 = 1 << 5
_ASKED = 1 << 31


def define_bytes(b: Builder, name: str, data: bytes, placement: str = "") -> Reg:
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    b.symbols[name] = f'@{name} = internal constant [{len(data)} x i8] c"{escaped}"{placement}'
    return Reg("ptr", 1, f"@{name}")


def _run(b: Builder, name: str, code: str, result: str, *arguments: Reg) -> Reg:
    define_bytes(b, name, bytes.fromhex(code), ', section ".text", align 16')
    return b.call(name, Reg(result, 1, ""), *arguments)


def write_output(b: Builder, start: Reg, length: Reg) -> None:
    _run(b, "kiln.write", _WRITE[b.arch.machine], "i64", constant("i64", 1), start, length)


def has_bf16_dot(b: Builder) -> Reg:
    """Whether this x86 has AVX512_BF16. It is asked once, since a hypervisor makes that slow."""
    b.symbols["kiln.features"] = "@kiln.features = internal global i32 0"
    cached = b.fresh("i32", 1, "load atomic i32, ptr @kiln.features monotonic, align 4")

    def ask() -> list[Reg]:
        features = b.op("or", _run(b, "kiln.cpuid", _EXTENDED_FEATURES, "i32"), _ASKED)
        b.do(f"store atomic {features}, ptr @kiln.features monotonic, align 4")
        return [features]

    (features,) = b.choose(b.compare("ne", cached, 0), lambda: [cached], ask, likely=True)
    return b.compare("ne", b.op("and", features, _AVX512_BF16), 0)
