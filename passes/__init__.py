"""Transformations from IRModule to IRModule, and the op vocabulary that they share."""
