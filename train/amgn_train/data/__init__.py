"""Training data: questions, their preparation, its cache and the order of batches."""
