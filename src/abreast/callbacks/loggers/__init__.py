"""The built-in loggers, one per module. `LoggerGroup` passes them records of plain values."""
