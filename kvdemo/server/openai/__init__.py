"""An OpenAI-compatible route to one compressed cache. It needs neither gradio nor the page."""
