"""The state of the user's Python code, for rules and reruns that come later than the call.

`reach` finds the places that a function `names`, and `past` puts back what they held, for the
length of one of its `visits`. `body_scope` finds the tracked tensors that a function closes over.
"""
