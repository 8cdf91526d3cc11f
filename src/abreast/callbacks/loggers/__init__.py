"""Loggers, one a file. Each gets plain records from the hub."""
