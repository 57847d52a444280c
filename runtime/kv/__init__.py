"""Owns the KV pool, and moves its blocks."""
