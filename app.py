"""The Space's entry point."""

from kvdemo.server.app import serve

if __name__ == "__main__":
    serve()
