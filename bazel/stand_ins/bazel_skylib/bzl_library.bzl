"""Bazel's own tools declare these for documentation, which nothing here builds."""

def bzl_library(**_attributes):
    pass
