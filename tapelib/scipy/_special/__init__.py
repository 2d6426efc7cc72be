"""The functions of `scipy.special`, by family. `ufuncs` has the means to declare them."""
