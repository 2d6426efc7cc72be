"""The `tracer`, which turns a call into a body, and the `guards` that say when that is stale."""
