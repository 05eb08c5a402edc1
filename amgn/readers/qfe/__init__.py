"""The Query Focused Extractor (Nishida et al., ACL 2019)."""
