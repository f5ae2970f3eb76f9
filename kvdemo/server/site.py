"""The page as static files. It is the server's page, with recordings in place of a model."""

import base64
import gzip
from pathlib import Path

from kvdemo.errors import RequestError
from kvdemo.eval.output import results_style
from kvdemo.io.files import write_file
from kvdemo.models.catalogue import CPU_MODELS, SPACE_MODELS
from kvdemo.server.examples import read_examples
from kvdemo.server.page.files import page_files
from kvdemo.server.page.page_settings import settings_for
from kvdemo.server.recordings import recorded_models
from kvdemo.viz.html_export import PLOTLY, site_index

GENERATOR = b'<meta name="generator" content="kvdemo site">'


def write_site(folder: Path) -> Path:
    """Returns its index.html. An earlier site in the folder is replaced."""
    index = folder / "index.html"
    if index.exists() and GENERATOR not in index.read_bytes():
        raise RequestError(f"{index} is not a page that `kvdemo site` wrote. Move it, or choose another folder.")
    models = list(dict.fromkeys(CPU_MODELS + SPACE_MODELS))
    recorded = {model for example in read_examples(models) for model in recorded_models(example.name)}
    settings = settings_for([model for model in models if model in recorded]) | {"static": True}
    files = {f"data/{name}.js": _script(text()) for name, text in page_files().items() if name != "export.html"}
    files |= {"plotly.min.js": PLOTLY.read_text("utf-8"), "index.html": site_index(settings, results_style.STYLE)}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(folder / name, text.encode())
    return index


def _script(text: str) -> str:
    """A page opened from file:// may fetch nothing, but it may run a script that hands over a text.

    The text is compressed, because a Space refuses a push with a file above 10 MB.
    """
    return (
        f'document.currentScript.content = "{base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()}";\n'
    )
