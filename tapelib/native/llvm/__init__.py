"""Writing LLVM's assembly language, compiling it, and the threads that run the result."""
