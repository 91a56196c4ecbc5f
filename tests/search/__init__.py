"""A search for wrong results among generated calls. `__main__.py` runs a long one."""
