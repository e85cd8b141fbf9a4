"""The first steps of a worker, which differ by system: as a fork of a server, or as a new interpreter."""
