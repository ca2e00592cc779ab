"""The servers that tests and benchmarks start on loopback, and the scripts that make them misbehave."""
