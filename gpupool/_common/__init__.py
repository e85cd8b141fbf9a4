"""What the caller and the workers both need: messages, the codec, shared memory and errors."""
