"""Times Fleet Agent beside its peers. Run it with `make bench`."""
