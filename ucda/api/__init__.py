"""The public functions. `ucda` exports them, and the commands call them."""
