"""Guards on a live module: what its graphs assumed, checked before each call."""
