"""In a worker: moving bytes on and off its device, beside the running task where that is possible."""
