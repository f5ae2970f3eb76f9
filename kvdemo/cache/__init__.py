"""Key and value storage, and attention over it."""
