"""A folder for each family. Each bench_*.py file in it defines a BENCHMARK."""
