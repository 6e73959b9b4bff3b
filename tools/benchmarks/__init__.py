"""The suites of `tools/benchmark.py`. Each module has a `results(workspace)` that yields its rows."""
