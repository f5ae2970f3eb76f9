"""Cache bytes at deployment scale. They are computed from a model's shape, and not measured."""
