"""Which samples stand at which position of an epoch. Pure functions, whose results saved states depend on."""
