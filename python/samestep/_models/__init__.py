"""Finding and downloading a named model, and using one outside a run."""
