"""Evidence built on the engine: sweeps, evaluation, profiling and benchmarks."""
