"""Running a function that was written for one example on many at once."""
