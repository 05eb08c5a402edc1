"""Comparison questions, made by rules from paragraphs that open as an encyclopedia's do."""
