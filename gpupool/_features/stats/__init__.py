"""`stats()`, `trace()` and the table that a printed executor shows."""
