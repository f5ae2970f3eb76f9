"""Loading models and running their layers. Nothing outside this package and the benchmark imports transformers."""
