"""Running a body on plain arrays. The back end for machine code is `tapelib.native`."""
