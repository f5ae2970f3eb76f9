"""The page: the only importer of gradio, spaces and plotly."""
