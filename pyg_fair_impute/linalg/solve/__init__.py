"""The linear solver: preconditioned conjugate gradients with a proven error bound."""
