"""What each op means, as TIR with no schedule. TVM's own tools and targets take it from there."""
