"""From the loop IR to LLVM: a kernel for each loop, and a `driver` that calls them in turn.

The driver's arrays lie in one `workspace`, and it reaches Python through `callbacks`.
"""
