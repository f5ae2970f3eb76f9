"""Where keys and values lie: the formats of their numbers, the stores that hold them, and whole caches."""
