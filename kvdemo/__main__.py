"""The `kvdemo` command as a process of its own, which `python -m kvdemo` also starts."""

import gc

from kvdemo.cli import main


def script() -> int:
    """Torch and transformers make a million objects that last. Collecting among them would take a sixth of a start."""
    gc.set_threshold(20_000)
    try:
        return main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    raise SystemExit(script())
