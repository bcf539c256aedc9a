"""The benchmarks that produce the figures in docs/results.md and docs/speed.md."""
