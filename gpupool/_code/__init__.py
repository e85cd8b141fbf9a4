"""How functions, classes, globals and settings reach a worker, and how to tell that one has changed."""
