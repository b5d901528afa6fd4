"""What a compiled model needs in order to run. Imports neither torch nor TVM's compiler."""
