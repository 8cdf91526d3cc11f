"""The former import path of two checks."""

from abreast.data.checks import check_data, is_open_loader

__all__ = ["check_data", "is_open_loader"]
