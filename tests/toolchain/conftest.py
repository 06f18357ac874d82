import pytest

from kernelkiln import KilnError
from kernelkiln.toolchain import _fetch, _store, build_toolchain


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """An empty store, with no index to reach and no pause between attempts."""
    monkeypatch.setenv("KERNELKILN_CACHE", str(tmp_path_factory.mktemp("a caché")))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_fetch, "RETRY_PAUSES", (0, 0))
    return _store.root()


@pytest.fixture(scope="session")
def ascend():
    """The real triton-ascend, downloaded once."""
    try:
        return build_toolchain("ascend")
    except KilnError as error:
        if "pip cannot download" not in str(error):
            raise
        pytest.skip("triton-ascend cannot be downloaded here, or has no wheel for this Python")
