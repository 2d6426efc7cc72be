"""The functions of `scipy.linalg`, and the ops behind them."""
