"""Requests in progress, and how a step advances them."""
