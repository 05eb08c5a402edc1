"""AMGN's asynchronous update: one group of relations after another."""
