"""Runs git and pip."""

import functools
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.toolchain._store import ToolchainError

# Settings that would make a checkout differ from the commit, or run the user's hooks.
_GIT_SETTINGS = ("core.autocrlf=false", "core.eol=lf", f"core.hooksPath={os.devnull}")


class ProgramError(ToolchainError):
    """A program failed. `output` is all that it printed, and the message is the end of that."""

    def __init__(self, output: str) -> None:
        super().__init__("\n".join(f"  {line}" for line in output.strip().splitlines()[-25:]))
        self.output = output


def run(
    command: Sequence[str | Path],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    """What the program printed, on both of its streams."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except FileNotFoundError:
        raise ToolchainError(f"{command[0]} is needed, and is not on PATH. Install it.") from None
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise ProgramError(output or f"it ended with status {done.returncode}")
    return output


@functools.cache
def _repository_variables() -> list[str]:
    """Set inside a git hook, they would turn our commands on the user's own repository."""
    names = run(["git", "rev-parse", "--local-env-vars"]).split()
    return [name for name in names if not name.startswith("GIT_CONFIG_")]


def git(folder: Path, *arguments: str | Path, configured: bool = True) -> str:
    """Run git in one of our folders. The user's configuration gives proxies and credentials."""
    environment = {k: v for k, v in os.environ.items() if k not in _repository_variables()}
    environment |= {"GIT_CEILING_DIRECTORIES": str(folder.resolve().parent), "LC_ALL": "C"}
    environment["GIT_TERMINAL_PROMPT"] = "0"
    environment.setdefault("GIT_HTTP_LOW_SPEED_LIMIT", "1")
    environment.setdefault("GIT_HTTP_LOW_SPEED_TIME", "60")
    if not configured:
        environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    settings = [word for setting in _GIT_SETTINGS for word in ("-c", setting)]
    return run(["git", *settings, *arguments], folder, environment)


def pip(action: str, *arguments: str | Path, environment: Mapping[str, str] | None = None) -> str:
    """Run pip, with the user's indexes. It follows no dependency: one could be another Triton."""
    options = ["--no-deps", "--no-input", "--disable-pip-version-check", "--retries", "2"]
    command = [sys.executable, "-B", "-P", "-m", "pip", action, *options, *arguments]
    return run(command, environment={**os.environ, **(environment or {})})
