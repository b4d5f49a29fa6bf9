"""Builds, runs, watches and times TensorRT engines, with nothing but TensorRT, NumPy and Python 3.8.

A copy of it, with ``errors.py`` and ``status.py``, goes into every job and bug report. So its imports are relative.
`session.Session` is the way in. `remote.Remote` gives the same in another interpreter.
"""
