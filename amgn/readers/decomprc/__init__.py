"""DecompRC: question decomposition and rescoring (Min et al., ACL 2019)."""
