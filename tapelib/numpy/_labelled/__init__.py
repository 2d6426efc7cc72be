"""pandas and xarray objects that meet a tensor, and keep their labels and their meaning."""
