"""`stream`: a generator that runs in a worker, and is read in the caller."""

# The actions of a stream's tasks. Each comes with the stream's id.
OPEN, ADVANCE, CLOSE = "open", "advance", "close"
