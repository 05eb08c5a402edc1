"""The paper's ablations over several seeds, as one table."""
