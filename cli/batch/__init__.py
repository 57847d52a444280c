"""Batch jobs: a file of requests in, and a file of results out that a second run completes."""
