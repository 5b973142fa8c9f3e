"""What the benchmarks share: synthetic weights, emulated peers and real servers."""
