"""The general backend: an unmodified transformers model, with kvdemo's attention."""
