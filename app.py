"""The Space's entry point."""

import gc

if __name__ == "__main__":
    gc.set_threshold(20_000)  # as the command does, in kvdemo/__main__.py
    from kvdemo.server.app import serve

    serve()
