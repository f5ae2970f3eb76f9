"""`kvdemo site`."""

import argparse
from pathlib import Path
from typing import Any


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("site", help="write the page and its recorded examples as static files")
    parser.set_defaults(handler=site_command)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="it is made if it does not exist")


def site_command(arguments: argparse.Namespace) -> None:
    from kvdemo.server.site import write_site

    print(f"Wrote {write_site(arguments.out)}. Open it in a browser, or put the folder on any static host.")
