"""From the loop IR to LLVM: a kernel for each loop, and a driver that calls them in turn."""
