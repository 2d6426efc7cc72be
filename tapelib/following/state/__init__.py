"""The state of the user's Python code, as a trace reads and changes it.

Rewritten code `reports` each use of one of the `places` to the trace's `journal`.
"""
