"""What the benchmarks share: a case, the ways to train it, the clock and fio."""
