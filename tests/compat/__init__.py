"""Holds today's code to what each release stored, sent and offered. README.md says how to record a release."""
