"""Turns logged jaxprs into one program, and finds its ops, state, loss and gradients."""
