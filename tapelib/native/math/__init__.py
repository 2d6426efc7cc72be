"""LLVM code for elementwise functions, of numbers and vectors. `elements` lists them by op."""
