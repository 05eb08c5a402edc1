"""One module for each op: it checks the arguments, chooses a backend, and registers the operator."""
