"""Files named after their content. Triton remembers a library by its path, so a path must never
come to mean something else."""

import hashlib
from pathlib import Path

from kernelkiln._files import cache_dir, write_atomically


def stored(text: str, name: str) -> Path:
    data = text.encode()
    path = cache_dir("extern") / hashlib.sha256(data).hexdigest()[:32] / name
    if not path.is_file() or path.read_bytes() != data:
        write_atomically(path, data)
    return path
