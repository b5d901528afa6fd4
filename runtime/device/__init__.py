"""The lazy "tvm" device. Unlike the rest of the runtime, it needs PyTorch."""
