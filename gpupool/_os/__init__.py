"""All that depends on the operating system, except starting processes: memory, pipes, waiting and forks."""
