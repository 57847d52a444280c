"""Holds a reply to a schema or a grammar."""
