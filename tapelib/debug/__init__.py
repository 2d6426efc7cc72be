"""Tools that explain a bad derivative."""
