"""The Triton sources of kiln_ops. They are compiled into the wheel, and not shipped in it."""
