"""Message passing over an edge list, with no softmax."""
