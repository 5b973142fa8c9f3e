"""What the benchmarks share: planted weights, paced peers and real servers."""
