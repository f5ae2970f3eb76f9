"""How keys and values are turned into bytes."""
