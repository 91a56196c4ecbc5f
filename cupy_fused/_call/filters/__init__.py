"""Lowers SciPy's filters to a problem with one `Filter` between pointwise steps.

A function that describes one takes a Checker, `pre`, `post`, the `Output`, the weights or None, and
then settings that are plain values. Its errors have the types of SciPy's.
"""
