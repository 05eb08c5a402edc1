"""From data files to examples, and from predictions to files and scores."""
