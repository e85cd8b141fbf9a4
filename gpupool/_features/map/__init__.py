"""`map` and `map_unordered`: their items, tasks and results, with progress and checkpoints."""
