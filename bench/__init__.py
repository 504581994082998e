"""The benchmark. docs/performance.md has its method and its current figures."""
