"""The Gradio app, the routes beside it, and the guard in front of both."""
