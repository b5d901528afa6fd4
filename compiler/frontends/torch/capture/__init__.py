"""Traces a model into one functional ATen graph, and records what the trace assumed."""
