"""A compressed cache as a thing to keep: asked again, talked to, saved, and handed to `generate`."""
