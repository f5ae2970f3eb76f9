"""What strategies do. Each is a recipe of parts, which see statistics and import no model, cache or page code."""
