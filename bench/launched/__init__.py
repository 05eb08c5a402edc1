"""Whole runs under the `deepspeed` launcher, held to a plain loop."""
