"""Attributes, items and augmented assignments to either, in followed code.

Most objects are accessed as they are. One that has Python code to run for it, a plain array that
may have to be adopted, or one that a journal must hear of, is put into a stand-in first.
"""
