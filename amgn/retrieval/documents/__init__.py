"""Users' files, each read by its format into blocks of text under headings."""
