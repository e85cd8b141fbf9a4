"""The jobs and contenders of `inference.py`."""
