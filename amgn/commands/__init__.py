"""The work behind the longer commands. `amgn.cli` has their arguments."""
