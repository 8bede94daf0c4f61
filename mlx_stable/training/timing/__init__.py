"""When a run will end, and how it keeps to --time-limit."""
