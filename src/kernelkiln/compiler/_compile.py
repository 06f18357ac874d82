"""The one way from a job to a binary, for builds and for `activate` alike."""

from kernelkiln.compiler._backend import backend
from kernelkiln.compiler._records import Binary, Job


def compile_job(job: Job) -> Binary:
    return backend(job.target.backend).compile(job)
