"""pyproject.toml -> kernels, variants and expressions. Private."""
