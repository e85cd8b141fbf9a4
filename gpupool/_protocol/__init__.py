"""What a caller and a worker agree on: messages, payloads, the status page and tickets."""
