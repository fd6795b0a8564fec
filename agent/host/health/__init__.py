"""Which job holds which device, and which devices are fit to be held."""
