"""How the benchmarks time their work and report it."""
