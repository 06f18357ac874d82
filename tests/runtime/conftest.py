from pathlib import Path

import pytest
from support import import_package, unpack

import kernelkiln


@pytest.fixture(scope="session")
def build_probes(tmp_path_factory):
    def build(*targets):
        output = tmp_path_factory.mktemp("probes")
        return kernelkiln.build_wheel(Path(__file__).parent, targets=targets, output=output).wheels[
            0
        ]

    return build


@pytest.fixture(scope="session")
def cpu_wheel(build_probes):
    return build_probes("cpu")


@pytest.fixture(scope="session")
def cpu_package(cpu_wheel):
    return unpack(cpu_wheel)


@pytest.fixture(scope="session")
def kernels(cpu_package):
    return import_package(cpu_package).load()
