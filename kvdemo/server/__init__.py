"""The server behind the page. It is the only importer of gradio, spaces and plotly."""
