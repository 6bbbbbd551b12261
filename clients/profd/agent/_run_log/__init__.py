"""A thinned record of the whole run, from which the daemon works out goodput and blame."""
