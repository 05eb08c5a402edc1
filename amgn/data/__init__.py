"""From files to examples, features and batches."""
