"""Bridges to other people's trainers. Each imports its trainer, so nothing is imported here."""
