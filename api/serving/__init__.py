"""An HTTP server for one artifact, with OpenAI's routes. It needs no PyTorch."""
