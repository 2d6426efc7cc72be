"""What any library needs of Python, and nothing about derivatives.

Weak containers, locks that survive a fork, context variables, optional dependencies, the user's
line in a traceback, wrappers that pickle, and DOT.
"""
