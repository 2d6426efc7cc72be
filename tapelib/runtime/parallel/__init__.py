"""The parallel device, which runs each op on several others, and what is built on it."""
