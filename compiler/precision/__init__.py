"""Measuring a policy's error, and fitting a policy to a budget."""
