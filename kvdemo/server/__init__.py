"""Serves the page to visitors, and a saved cache to OpenAI's clients. Only this package imports gradio and spaces."""
