"""Follows the token axis through a program, to refuse leaks and to compile a row at a time."""
