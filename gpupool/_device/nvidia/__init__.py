"""A GPU through NVIDIA's driver, whose calls cost a fraction of torch's and can do more."""
