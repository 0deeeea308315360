"""`per_sample` and its checker. The source that they install is in `_sources/sample_keys.py`."""
