"""From an example to tensors: tokens, their alignment to the text, labels and batches."""
