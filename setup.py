"""Stops an installation that cannot work, with the reason. pyproject.toml describes the package.

Without this check, pip would report only that no version of torch matches.
"""

import importlib.util
import platform
import sys
import sysconfig

from setuptools import setup


def obstacle() -> str | None:
    if importlib.util.find_spec("torch"):  # the user's own build, which pip shows us with --no-build-isolation
        return None
    if platform.system() == "Darwin" and platform.machine() == "x86_64":
        return (
            "kvdemo needs torch 2.8 or later, and PyPI has none for an Intel Mac. If this Mac has Apple silicon, "
            "use an arm64 build of Python. Otherwise run kvdemo in a Linux container, such as Docker's python:3.12."
        )
    if sysconfig.get_platform() == "win-arm64":
        return (
            "kvdemo needs torch 2.8 or later, and PyPI has none for Windows on ARM. "
            "Run kvdemo in WSL, or use the x64 build of Python, which Windows emulates."
        )
    return None


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(reason)
    setup()
