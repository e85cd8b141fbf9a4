"""In the caller: pickling a call, and working out which definitions it needs beside it."""
