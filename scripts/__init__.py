"""Tools for developers, which the Makefile runs."""
