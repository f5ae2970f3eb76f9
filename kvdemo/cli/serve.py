"""`kvdemo serve`."""

import argparse
import os
from typing import Any


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("serve", help="open the page in a browser")
    parser.set_defaults(handler=serve_command)
    parser.add_argument("--host", help="the address to listen on; loopback by default")
    parser.add_argument("--port", type=int)
    parser.add_argument("--models", help="Hub ids or folders, separated by commas; the first is the default")


def serve_command(arguments: argparse.Namespace) -> None:
    if arguments.models:
        os.environ["KVDEMO_MODELS"] = arguments.models
    from kvdemo.server.app import serve

    serve(arguments.host, arguments.port)
