"""Cognitive Graph QA (Ding et al., ACL 2019)."""
