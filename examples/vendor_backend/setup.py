"""Builds the driver. It is a plain shared library, which Python never imports."""

from setuptools import Extension, setup

from kernelkiln.plugin import driver_header

driver = Extension(
    "acme_backend.driver",
    ["driver.c"],
    include_dirs=[str(driver_header().parent)],
    libraries=["dl"],
    py_limited_api=True,
)
setup(ext_modules=[driver])
