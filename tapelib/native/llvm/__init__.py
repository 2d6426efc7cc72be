"""Writing LLVM's assembly language: a `Value`, the `Code` of a function, and a `Module`.

`machine` compiles a module, `symbols` finds what it calls, and `pool` has the threads that run it.
"""
