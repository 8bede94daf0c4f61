"""Speed and memory, each against a peer or a twin in the same run. docs/performance.md has the results."""
