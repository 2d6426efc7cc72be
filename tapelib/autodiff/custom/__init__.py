"""Rules that the user wrote, and functions that are run again in place of being recorded.

All come down to `custom_op`. The other files check that a rule or a rerun can be trusted.
"""
