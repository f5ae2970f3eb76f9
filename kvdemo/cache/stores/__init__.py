"""Where the keys, or the values, of one group of layers lie. There is a store for each kind of format."""
