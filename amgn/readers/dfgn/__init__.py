"""The Dynamically Fused Graph Network (Qiu et al., ACL 2019)."""
