"""Readers for data sets in their official formats, and generators for the made-up ones."""
