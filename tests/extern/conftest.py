import pytest


@pytest.fixture(autouse=True)
def _own_triton_cache(tmp_path, monkeypatch):
    """Stock Triton must really compile, and must leave the user's cache alone."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton-cache"))
