"""Ops that stand for a whole function: `callbacks`, `custom_rules`, and their base in `composite`.

`replay` runs a body op by op. Traced under a transform, that gives the bodies of its `derivatives`.
"""
