"""Views and in-place writes, built from ordinary ops so that every recorder follows them."""
