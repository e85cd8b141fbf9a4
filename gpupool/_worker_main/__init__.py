"""Where a worker process begins: as a fork of a server, or as a new interpreter. It joins the features to the core."""
