"""Plain text: words, sentences, titles, names and mentions."""
