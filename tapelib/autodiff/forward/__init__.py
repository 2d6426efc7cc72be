"""Forward mode, built on `autodiff.accumulator`: quicker, batched, and as users hold it."""
