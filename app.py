"""The Space's entry point."""

from kvdemo.ui.app import serve

if __name__ == "__main__":
    serve()
