"""The Keras layers that the builders use."""
