"""From a graph's body to the loop IR, by one rule for each op.

`body.py` walks the nodes and has what the rules work with. The other files hold the rules.
"""
