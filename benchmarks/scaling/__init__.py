"""The parts of `scale.py`. Each yields its figures a row at a time."""
