"""What the benchmarks time: the calls, the models, and the peers that they are compared with."""
