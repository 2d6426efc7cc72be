"""When and in which thread an op runs: scopes, executors and cancellation."""
