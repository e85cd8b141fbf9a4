"""What a pool shows while it runs: its workers' output, their history, and progress bars."""
