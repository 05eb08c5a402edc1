"""The Asynchronous Multi-grained Graph Network (Li et al., IJCAI 2021)."""
