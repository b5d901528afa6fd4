// The generated code includes this, and needs nothing from it.
