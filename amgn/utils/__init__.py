"""Plumbing that knows nothing of questions: files, progress, memory and downloads."""
