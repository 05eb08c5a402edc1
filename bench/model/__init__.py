"""Speed and memory of training, prediction, preparation and the commands."""
