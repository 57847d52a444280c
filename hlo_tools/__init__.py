"""Reads, checks and rewrites programs that follow the contract."""
