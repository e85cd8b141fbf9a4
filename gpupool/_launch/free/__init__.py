"""`devices="free"`: who is using a GPU (`usage`), and keeping other pools off those that are taken (`reservations`)."""
