"""The state of the user's Python code, as a trace reads and changes it.

Rewritten code `reports` each use of one of the `places` to the trace's `journal`, which keeps a
`ledger`. `locating` finds the places, `contents` records whole objects, and `unfollowed` says what
to assume of code that reports nothing.
"""
