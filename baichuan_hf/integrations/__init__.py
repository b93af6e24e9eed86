"""Baichuan in other engines."""
